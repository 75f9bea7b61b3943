// Takes some of the page's nodes. Draws them on a canvas that can be panned, zoomed and walked through.
"use strict";

const BOX = { width: 168, height: 42 };
const PITCH = { x: 190, y: 70 };
const MAP_WIDTH = 72;
const LEGIBLE = 0.55; // the least zoom at which a label can be read
const INK = { text: "#1f2430", muted: "#5f6878", edge: "#9aa3b2", accent: "#2457d6", match: "#e8a200" };
const MARKS = { removed: ["#fcd9d9", "#c92a2a"], added: ["#cff3d9", "#1d8a45"], kept: ["#ffffff", "#c5cbd6"] };

// Strings among the children become text nodes, so nothing that a user has named is ever read as markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

const link = (text, onclick) => element("button", { className: "link", onclick }, text);
const facts = (rows) =>
  rows
    .filter(([, value]) => value.length)
    .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Drawing {
  // `describe(node)` gives more rows for the card of the selected node.
  constructor(figure, data, describe) {
    Object.assign(this, { data, describe, nodes: [], matches: new Set(), path: new Set(), selected: -1 });
    this.camera = { x: 0, y: 0, zoom: 1 };
    this.canvas = element("canvas");
    this.details = element("div", { className: "details", hidden: true });
    const buttons = [
      ["+", "+", "Zoom in"],
      ["\u2212", "-", "Zoom out"],
      ["Fit", "0", "Fit"],
    ].map(([text, key, title]) => element("button", { title, onclick: () => this.press(key) }, text));
    const zoom = element("div", { className: "zoom" }, buttons);
    figure.append(element("div", { className: "drawing" }, this.canvas, this.details), zoom);
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
    this.listen();
  }

  // `marks` maps nodes to keys of MARKS. The sources of a kept node are not drawn.
  show(nodes, results, marks = new Map()) {
    Object.assign(this, { nodes, marks, results: new Set(results), labels: new Map() });
    this.places = new Map(nodes.map((node, place) => [node, place]));
    const placesOf = (list) => list.map((node) => this.places.get(node)).filter((place) => place !== undefined);
    this.sources = nodes.map((node) => (marks.get(node) === "kept" ? [] : placesOf(node.sources)));
    Object.assign(this, layOut(this.sources));
    const left = this.columns.reduce((least, column) => Math.min(least, column), Infinity);
    this.xs = this.columns.map((column) => (column - left + 0.5) * PITCH.x);
    this.ys = this.rows.map((row) => (row + 0.5) * PITCH.y);
    this.width = this.xs.reduce((most, x) => Math.max(most, x), 0) + PITCH.x / 2;
    this.height = Math.max(this.layers.length, 1) * PITCH.y;
    this.select(null);
    this.fit();
    if (this.camera.zoom < LEGIBLE) {
      const isChanged = (place) => /removed|added/.test(marks.get(nodes[place]));
      const start = [...this.spine].findLast(isChanged) ?? this.layers.flat().find(isChanged) ?? [...this.spine].at(-1);
      const zoom = this.canvas.clientWidth < 700 ? 0.65 : 0.8;
      this.camera = { x: this.xs[start], y: Math.max(this.ys[start], this.canvas.clientHeight / 2 / zoom - 40), zoom };
    }
  }

  fit() {
    const zoom = Math.min((this.canvas.clientWidth - 16) / this.width, (this.canvas.clientHeight - 16) / this.height);
    this.camera = { x: this.width / 2, y: this.height / 2, zoom: clamp(zoom, 1e-4, 1.15) };
    this.redraw();
  }

  // About a point, which is measured from the canvas's centre.
  zoomBy(factor, x = 0, y = 0) {
    const old = this.camera.zoom;
    const zoom = clamp(old * factor, Math.min(0.2, this.canvas.clientHeight / this.height / 2, old), 3);
    this.camera = { x: this.camera.x + x / old - x / zoom, y: this.camera.y + y / old - y / zoom, zoom };
    this.redraw();
  }

  panBy(x, y) {
    const camera = this.camera;
    camera.x = clamp(camera.x + x / camera.zoom, 0, this.width);
    camera.y = clamp(camera.y + y / camera.zoom, 0, this.height);
    this.redraw();
  }

  goTo(node) {
    const place = this.places.get(node);
    this.camera = { x: this.xs[place], y: this.ys[place], zoom: Math.max(this.camera.zoom, 0.8) };
    this.select(node);
  }

  select(node) {
    this.selected = this.places.get(node) ?? -1;
    this.details.hidden = !node;
    this.redraw();
    if (!node) return;
    const named = (other) =>
      this.places.has(other) ? link(other.title, () => this.goTo(other)) : `${other.constant ?? other.title}\u2003`;
    const rows = [
      ["type", node.type],
      ["with", node.settings],
      ["reads", node.sources.map(named)],
      ["read by", [...new Set(this.readers[this.selected])].map((place) => named(this.nodes[place]))],
      ...this.describe(node),
    ];
    const body = node.body ? [element("pre", {}, node.body)] : [];
    this.details.replaceChildren(element("h2", {}, node.title), element("dl", {}, facts(rows)), ...body);
  }

  // Whether the key means something here.
  press(key) {
    const zooms = { "+": 1.4, "=": 1.4, "-": 1 / 1.4 };
    if (key in zooms) this.zoomBy(zooms[key]);
    else if (key === "0") this.fit();
    else if (key.startsWith("Arrow") && this.nodes.length) this.goTo(this.nodes[this.neighbour(key)]);
    else return false;
    return true;
  }

  neighbour(key) {
    const from = this.selected;
    if (from < 0) return this.nearest(this.camera.x, this.camera.y);
    const layer = this.layers[this.rows[from]];
    const closest = (places) => places.toSorted((one, other) => away(one) - away(other))[0];
    const away = (place) => Math.abs(this.rows[place] - this.rows[from]) + (this.sources[place].length ? 0 : 1e9);
    const found = {
      ArrowUp: () => closest(this.sources[from]),
      ArrowDown: () => closest(this.readers[from]),
      ArrowLeft: () => layer[layer.indexOf(from) - 1],
      ArrowRight: () => layer[layer.indexOf(from) + 1],
    };
    return found[key]() ?? from;
  }

  nearest(x, y) {
    const away = (place) =>
      Math.max(Math.abs(this.xs[place] - x) / BOX.width, Math.abs(this.ys[place] - y) / BOX.height);
    return this.nodes.reduce((best, _, place) => (away(place) < away(best) ? place : best), 0);
  }

  listen() {
    const canvas = this.canvas;
    const fromCentre = (event) => [event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2];
    let drag = null;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      const onMap = this.hasMap() && event.offsetX > canvas.clientWidth - MAP_WIDTH;
      drag = { x: event.clientX, y: event.clientY, moved: 0, onMap };
      canvas.onpointermove(event);
    };
    canvas.onpointermove = (event) => {
      if (drag?.onMap) {
        this.camera.x = clamp(1 - (canvas.clientWidth - event.offsetX) / MAP_WIDTH, 0, 1) * this.width;
        this.camera.y = clamp(event.offsetY / canvas.clientHeight, 0, 1) * this.height;
        this.redraw();
      } else if (drag) {
        const [x, y] = [drag.x - event.clientX, drag.y - event.clientY];
        drag = { x: event.clientX, y: event.clientY, moved: drag.moved + Math.hypot(x, y) };
        this.panBy(x, y);
      }
    };
    canvas.onpointercancel = () => (drag = null);
    canvas.onpointerup = (event) => {
      if (drag && !drag.onMap && drag.moved < 4 && this.nodes.length) this.click(...fromCentre(event));
      drag = null;
    };
    const turn = (event) => {
      event.preventDefault();
      if (event.ctrlKey || event.metaKey) this.zoomBy(2 ** (-clamp(event.deltaY, -40, 40) / 100), ...fromCentre(event));
      else this.panBy(event.deltaX, event.deltaY);
    };
    canvas.addEventListener("wheel", turn, { passive: false });
  }

  // From far away a click goes to the nearest node, since none could be hit.
  click(across, down) {
    const { x, y, zoom } = this.camera;
    const point = [x + across / zoom, y + down / zoom];
    const place = this.nearest(...point);
    const hits =
      Math.abs(this.xs[place] - point[0]) < BOX.width / 2 && Math.abs(this.ys[place] - point[1]) < BOX.height / 2;
    if (zoom < LEGIBLE / 2) this.goTo(this.nodes[place]);
    else this.select(hits ? this.nodes[place] : null);
  }

  hasMap() {
    const zoom = this.camera.zoom;
    return this.height * zoom > 1.5 * this.canvas.clientHeight || this.width * zoom > 1.5 * this.canvas.clientWidth;
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (this.canvas.clientWidth && this.places) this.draw();
    });
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    const { x, y, zoom } = this.camera;
    const reach = { x: width / 2 / zoom + PITCH.x, y: height / 2 / zoom + PITCH.y };
    const isNear = (place) => Math.abs(this.xs[place] - x) < reach.x && Math.abs(this.ys[place] - y) < reach.y;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.save();
    pen.transform(zoom, 0, 0, zoom, width / 2 - x * zoom, height / 2 - y * zoom);
    this.sources.forEach((list, place) => {
      if (this.ys[place] < y - reach.y) return;
      for (const source of list) if (this.ys[source] < y + reach.y) this.drawEdge(pen, source, place);
    });
    this.nodes.forEach((_, place) => isNear(place) && this.drawNode(pen, place));
    pen.restore();
    if (this.hasMap()) this.drawMap(pen, width, height);
  }

  // An edge that passes rows bows out, or the nodes in between would hide it. A far one is faint.
  drawEdge(pen, from, to) {
    const [x0, y0] = [this.xs[from], this.ys[from] + BOX.height / 2];
    const [x1, y1] = [this.xs[to], this.ys[to] - BOX.height / 2];
    const rows = this.rows[to] - this.rows[from];
    const isHidden = rows > 1 && Math.abs(x1 - x0) < BOX.width;
    const bow = isHidden ? (x0 > x1 + 1 ? 1 : -1) * PITCH.x * (0.55 + Math.log(rows) / 8) : 0;
    const lean = Math.min((y1 - y0) / (bow ? 6 : 2), 4 * PITCH.y);
    const isSelected = from === this.selected || to === this.selected;
    const isBold = isSelected || (this.path.has(this.nodes[from]) && this.path.has(this.nodes[to]));
    pen.strokeStyle = pen.fillStyle = isBold ? INK.accent : rows > 24 ? `${INK.edge}55` : INK.edge;
    pen.lineWidth = Math.max(isBold ? 2.2 : 1.2, 0.4 / this.camera.zoom);
    pen.beginPath();
    pen.moveTo(x0, y0);
    pen.bezierCurveTo(x0 + bow, y0 + lean, x1 + bow, y1 - lean, x1, y1 - 5);
    pen.stroke();
    pen.beginPath();
    pen.moveTo(x1, y1);
    pen.lineTo(x1 - 4, y1 - 7);
    pen.lineTo(x1 + 4, y1 - 7);
    pen.fill();
  }

  drawNode(pen, place) {
    const node = this.nodes[place];
    const [x, y] = [this.xs[place], this.ys[place]];
    const [fill, border] = MARKS[this.marks.get(node)] ?? [this.data.colours[node.family], INK.edge];
    const ring = place === this.selected ? INK.accent : this.matches.has(node) && INK.match;
    pen.fillStyle = fill;
    pen.strokeStyle = ring || (this.results.has(node) && !this.marks.has(node) ? INK.text : border);
    pen.lineWidth = ring ? Math.max(3, 2 / this.camera.zoom) : this.results.has(node) ? 2.2 : 1;
    pen.beginPath();
    pen.roundRect(x - BOX.width / 2, y - BOX.height / 2, BOX.width, BOX.height, node.family === "input" ? 20 : 6);
    pen.fill();
    pen.stroke();
    if (this.camera.zoom < LEGIBLE / 2) return;
    pen.textAlign = "center";
    pen.font = "600 13px system-ui, sans-serif";
    pen.fillStyle = INK.text;
    pen.fillText(this.label(pen, node), x, y - 3);
    pen.font = "11px system-ui, sans-serif";
    pen.fillStyle = INK.muted;
    pen.fillText(this.fitted(pen, node.type), x, y + 13);
  }

  // With the constants that have no node here, and the settings if they fit and the type does not tell them.
  label(pen, node) {
    if (!this.labels.has(node)) {
      const hidden = this.marks.get(node) === "kept" ? [] : node.sources.filter((source) => !this.places.has(source));
      const name = [node.constant ?? node.title, ...hidden.map((source) => source.constant)].join(" ");
      const settings = /^(reshape|expand)$/.test(node.title) ? "" : node.settings;
      const choices = [settings, settings.replace(/, axes.*/, "")].map((text) => `${name} ${text}`.trim());
      this.labels.set(node, choices.find((text) => this.fitted(pen, text) === text) ?? this.fitted(pen, name));
    }
    return this.labels.get(node);
  }

  // The middle goes, since both the start and the end of a name tell it from others.
  fitted(pen, text) {
    const share = (BOX.width - 16) / pen.measureText(text).width;
    const half = Math.floor((text.length * share - 2) / 2);
    return share >= 1 ? text : `${text.slice(0, half)}\u2026${text.slice(text.length - half)}`;
  }

  drawMap(pen, width, height) {
    const [left, across, down] = [width - MAP_WIDTH, MAP_WIDTH / this.width, height / this.height];
    pen.fillStyle = "#f1f3f7";
    pen.fillRect(left, 0, MAP_WIDTH, height);
    const dots = (colour, size, wanted) => {
      pen.fillStyle = colour;
      this.nodes.forEach((node, place) => {
        if (wanted(node))
          pen.fillRect(left + this.xs[place] * across - size, this.ys[place] * down - size / 2, 2 * size, size);
      });
    };
    dots(INK.edge, 1.5, () => true);
    for (const mark of ["removed", "added"]) dots(MARKS[mark][1], 2, (node) => this.marks.get(node) === mark);
    dots(INK.match, 3, (node) => this.matches.has(node));
    const tall = Math.max((height / this.camera.zoom) * down, 4);
    pen.fillStyle = `${INK.accent}30`;
    pen.fillRect(left, this.camera.y * down - tall / 2, MAP_WIDTH, tall);
  }
}
