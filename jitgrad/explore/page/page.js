// Takes the data that `jitgrad.view` wrote into the page. Fills the three tabs, and routes the search and the keys.
// A tab has `open()`, `press(key)`, `find(words)`, which gives its matches, and `goTo(match)`.
"use strict";

const FEW_NODES = 12; // in a larger rewrite, as in a whole graph, a constant is written into the nodes that read it

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const muted = (text) => element("span", { className: "muted" }, text);
const hasAll = (text, words) => words.every((word) => text.toLowerCase().includes(word));

function markCurrent(buttons, current) {
  for (const button of buttons) button.ariaCurrent = button === current ? "true" : null;
  current?.scrollIntoView({ block: "nearest" });
}

// Numbers become the objects that they stand for.
async function readData() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  data.nodesOf = (numbers) => numbers.map((number) => data.nodes[number]);
  for (const node of data.nodes)
    Object.assign(node, { sources: data.nodesOf(node.sources), line: data.lines[node.line] });
  for (const line of data.lines) line.kernels = [];
  for (const kernel of data.kernels) {
    kernel.lines = kernel.lines.map((number) => data.lines[number]);
    for (const line of kernel.lines) line.kernels.push(kernel);
  }
  return data;
}

class GraphTab {
  constructor(page, data) {
    Object.assign(this, { page, data, drawing: new Drawing(byId("whole"), data, (node) => page.describe(node)) });
    byId("stage").append(...data.graphs.map((graph) => element("option", {}, graph.name)));
    byId("stage").onchange = () => this.showStage();
    byId("critical").onchange = () => this.markPath();
    for (const [family, background] of Object.entries(data.colours)) {
      byId("legend").append(element("span", { style: `background: ${background}` }, family));
    }
  }

  open() {
    if (!this.graph) this.showStage();
  }

  showStage() {
    this.graph = this.data.graphs[byId("stage").selectedIndex];
    this.drawing.show(this.data.nodesOf(this.graph.nodes), this.data.nodesOf(this.graph.results));
    byId("summary").textContent = this.graph.summary;
    this.byLine = Map.groupBy(this.drawing.nodes, (node) => node.line);
    const lines = this.data.lines.filter((line) => this.byLine.has(line));
    lines.sort((one, other) => one.place.localeCompare(other.place, "en", { numeric: true }));
    this.buttons = new Map(lines.map((line) => [line, this.lineButton(line)]));
    byId("lines").replaceChildren(element("div", {}, [...this.buttons.values()]));
    this.markPath();
    this.page.search();
  }

  lineButton(line) {
    const parts = [
      element("span", {}, line.place),
      muted(this.byLine.get(line).length),
      element("code", {}, line.code),
    ];
    return element("button", { title: line.code, onclick: () => this.showLine(line) }, parts);
  }

  // The line's nodes become the matches, so that Enter or another click goes through them.
  showLine(line) {
    if (this.buttons.get(line)?.ariaCurrent) return this.page.nextMatch(1);
    this.page.setMatches((this.drawing.matches = new Set(this.byLine.get(line))));
    markCurrent(this.buttons.values(), this.buttons.get(line));
  }

  markPath() {
    this.drawing.path = new Set(byId("critical").checked ? this.data.nodesOf(this.graph.path) : []);
    this.drawing.redraw();
  }

  find(words) {
    const text = (node) => [node.title, node.settings, node.type, node.line?.place, node.line?.label].join(" ");
    this.drawing.matches = new Set(words.length ? this.drawing.nodes.filter((node) => hasAll(text(node), words)) : []);
    markCurrent(this.buttons.values(), null);
    this.drawing.select(null);
    return this.drawing.matches;
  }

  goTo(node) {
    this.drawing.goTo(node);
  }

  press(key) {
    return this.drawing.press(key);
  }
}

// The steps are each pass that changed something, as a whole, followed by each rule that fired in it.
class RewritesTab {
  constructor(page, data) {
    Object.assign(this, { data, steps: [], firsts: [], at: 0, buttons: [] });
    this.drawings = ["before", "after"].map((id) => new Drawing(byId(id), data, (node) => page.describe(node)));
    data.passes.forEach((pass, number) => {
      if (pass.level !== data.passes[number - 1]?.level)
        byId("passes").append(element("h2", {}, `${pass.level} level`));
      this.add(pass);
    });
    byId("slider").max = this.steps.length - 1;
    byId("slider").oninput = () => this.goTo(byId("slider").valueAsNumber);
    byId("previous").onclick = () => this.press("ArrowLeft");
    byId("next").onclick = () => this.press("ArrowRight");
  }

  // A click on a rule goes to the next time that it fired.
  add(pass) {
    const button = (className, name, note, steps) => {
      const onclick = () => this.goTo(steps[(steps.indexOf(this.at) + 1) % steps.length]);
      const properties = { className, onclick, title: name, disabled: !steps.length };
      const made = element("button", properties, element("span", {}, name), muted(note));
      byId("passes").append(made);
      this.buttons.push(made);
      for (const step of steps) this.steps[step].button = made;
    };
    if (!pass.changes && !pass.rewrites.length) return button("", pass.name, "no change", []);
    this.firsts.push(this.steps.push({ pass }) - 1);
    button("", pass.name, pass.time, this.firsts.slice(-1));
    const steps = pass.rewrites.map((rewrite) => this.steps.push({ pass, rewrite }) - 1);
    for (const [rule, own] of Map.groupBy(steps, (step) => this.steps[step].rewrite.rule)) {
      button("inner", rule, `\u00d7${own.length}`, own);
    }
  }

  open() {
    if (this.steps.length) this.goTo(this.at);
  }

  goTo(number) {
    this.at = clamp(number, 0, this.steps.length - 1);
    const { pass, rewrite, button } = this.steps[this.at];
    markCurrent(this.buttons, button);
    byId("slider").value = this.at;
    byId("position").value = `${this.at + 1} of ${this.steps.length}`;
    byId("previous").disabled = this.at === 0;
    byId("next").disabled = this.at === this.steps.length - 1;
    byId("rule").textContent = rewrite ? rewrite.rule : `Pass: ${pass.name}`;
    byId("graph-change").hidden = !(rewrite || pass.graphs);
    byId("text-change").hidden = !byId("graph-change").hidden;
    if (rewrite) this.showRewrite(pass, rewrite);
    else this.showPass(pass);
  }

  showRewrite(pass, rewrite) {
    const nodesOf = this.data.nodesOf;
    const line = this.data.nodes[rewrite.before].line;
    byId("rule-note").textContent =
      `A rule of the pass ${pass.name}` + (line ? `, at ${line.place}: ${line.code}` : "");
    [
      ["removed", rewrite.before],
      ["added", rewrite.after],
    ].forEach(([mark, root], side) => {
      const changed = nodesOf(rewrite[mark]);
      const read = new Set([this.data.nodes[root], ...changed.flatMap((node) => node.sources)]);
      const kept = nodesOf(rewrite.kept).filter((node) => read.has(node));
      const marks = new Map([...kept.map((node) => [node, "kept"]), ...changed.map((node) => [node, mark])]);
      const shown = [...marks.keys()].filter((node) => marks.size <= FEW_NODES || node.constant === null);
      this.drawings[side].show(shown, nodesOf([root]), marks);
    });
  }

  showPass(pass) {
    const fired = pass.rewrites.length ? `; ${counted(pass.rewrites.length, "rewrite")} by rules` : "";
    byId("rule-note").textContent = `${pass.time}; ${pass.note}${fired}`;
    ["removed", "added"].forEach((mark, side) => {
      if (pass.graphs) {
        const graph = this.data.graphs[pass.graphs[side]];
        const marks = new Map(this.data.nodesOf(pass[mark]).map((node) => [node, mark]));
        this.drawings[side].show(this.data.nodesOf(graph.nodes), this.data.nodesOf(graph.results), marks);
      } else {
        const lines = (numbers) =>
          numbers
            .map((number) => this.data.texts[number])
            .join("\n\n")
            .split("\n");
        const others = new Set(["", ...lines(pass[side ? "removed" : "added"])]);
        const shown = (line) => (others.has(line) ? `${line}\n` : element("span", { className: mark }, `${line}\n`));
        byId(side ? "text-after" : "text-before").replaceChildren(element("div", {}, lines(pass[mark]).map(shown)));
      }
    });
  }

  find(words) {
    const text = ({ pass, rewrite }) => {
      const node = this.data.nodes[rewrite?.before];
      return rewrite ? [rewrite.rule, node.title, node.line?.place].join(" ") : pass.name;
    };
    return words.length ? [...this.steps.keys()].filter((step) => hasAll(text(this.steps[step]), words)) : [];
  }

  press(key) {
    const moves = {
      ArrowLeft: this.at - 1,
      ArrowRight: this.at + 1,
      ArrowUp: this.firsts.findLast((first) => first < this.at) ?? this.at,
      ArrowDown: this.firsts.find((first) => first > this.at) ?? this.at,
    };
    if (!(key in moves)) return this.drawings.map((drawing) => drawing.press(key))[0];
    this.goTo(moves[key]);
    return true;
  }
}

class KernelsTab {
  constructor(page, data) {
    Object.assign(this, { page, data, kernel: data.kernels[0], level: 0 });
    const longest = data.kernels.reduce((most, kernel) => Math.max(most, kernel.seconds), 0);
    for (const kernel of data.kernels) {
      const bar = element("div", { className: "bar", style: `width: ${(100 * kernel.seconds) / (longest || 1)}%` });
      const about = element("code", {}, kernel.inputs || kernel.lines.map((line) => line.place).join(" "));
      const parts = [element("span", {}, kernel.name), muted(kernel.time), about, bar];
      kernel.button = element("button", { title: kernel.name, onclick: () => this.goTo(kernel) }, parts);
    }
    this.levels = data.levels.map((name, level) =>
      element("button", { onclick: () => this.goTo(this.kernel, level) }, name),
    );
    byId("levels").append(...this.levels);
    byId("total").textContent = data.total;
    byId("order").hidden = !longest;
    byId("order").onchange = () => this.sort();
    this.sort();
  }

  sort() {
    const byTime = byId("order").value === "time";
    this.listed = this.data.kernels.toSorted((one, other) => (byTime ? other.seconds - one.seconds : 0));
    byId("kernel-list").replaceChildren(
      element(
        "div",
        {},
        this.listed.map((kernel) => kernel.button),
      ),
    );
    if (byTime) this.goTo(this.listed[0]);
  }

  open() {
    if (this.kernel) this.goTo(this.kernel);
  }

  goTo(kernel, level = this.level) {
    if (!kernel) return;
    Object.assign(this, { kernel, level });
    markCurrent(
      this.listed.map((each) => each.button),
      kernel.button,
    );
    markCurrent(this.levels, this.levels[level]);
    const lines = kernel.lines.map((line) => this.page.lineLink(line));
    byId("kernel-name").textContent = kernel.name;
    byId("kernel-facts").replaceChildren(...facts([...kernel.facts, ["inputs", kernel.inputs], ["from", lines]]));
    byId("code").textContent = kernel.texts[level].map((number) => this.data.texts[number]).join("\n\n");
    byId("code").scrollTo(0, 0);
  }

  find(words) {
    const text = (kernel) => [kernel.name, kernel.inputs, ...kernel.lines.map((line) => line.place)].join(" ");
    for (const kernel of this.listed) kernel.button.hidden = !hasAll(text(kernel), words);
    return words.length ? this.listed.filter((kernel) => !kernel.button.hidden) : [];
  }

  press(key) {
    const shown = this.listed.filter((kernel) => !kernel.button.hidden);
    const [down, right] = [{ ArrowUp: -1, ArrowDown: 1 }[key], { ArrowLeft: -1, ArrowRight: 1 }[key]];
    if (down && document.activeElement !== byId("code")) this.goTo(shown[shown.indexOf(this.kernel) + down]);
    else if (right) this.goTo(this.kernel, clamp(this.level + right, 0, this.levels.length - 1));
    else return false;
    return true;
  }
}

class Page {
  constructor(data) {
    document.title = `${data.title} \u00b7 jitgrad`;
    byId("title").textContent = data.title;
    this.tabs = {
      graph: new GraphTab(this, data),
      rewrites: new RewritesTab(this, data),
      kernels: new KernelsTab(this, data),
    };
    this.buttons = [...byId("tabs").children];
    for (const button of this.buttons) button.onclick = () => this.open(button.dataset.tab);
    byId("search").oninput = () => this.search();
    byId("help-button").onclick = () => byId("help").showModal();
    document.addEventListener("keydown", (event) => this.press(event) && event.preventDefault());
    this.open("graph");
  }

  open(name) {
    this.tab = this.tabs[name];
    for (const each in this.tabs) byId(each).hidden = each !== name;
    markCurrent(
      this.buttons,
      this.buttons.find((button) => button.dataset.tab === name),
    );
    byId("search").value = "";
    this.tab.open();
    this.search();
  }

  search() {
    this.setMatches(this.tab.find(byId("search").value.toLowerCase().split(/\s+/).filter(Boolean)));
  }

  setMatches(matches) {
    Object.assign(this, { matches: [...matches], match: -1 });
    byId("found").value = byId("search").value.trim() ? "no match" : "";
    this.nextMatch(1);
  }

  nextMatch(by) {
    const count = this.matches.length;
    if (!count) return;
    this.match = (this.match + by + count) % count;
    byId("found").value = `${this.match + 1} of ${count}`;
    this.tab.goTo(this.matches[this.match]);
  }

  lineLink(line) {
    const show = () => {
      this.open("graph");
      this.tab.showLine(line);
    };
    return Object.assign(link(line.place, show), { title: line.code });
  }

  describe({ line, gradient }) {
    if (!line) return [];
    const showKernels = () => {
      this.open("kernels");
      for (const kernel of this.tab.listed) kernel.button.hidden = !kernel.lines.includes(line);
      this.setMatches(line.kernels);
    };
    const kernels = line.kernels.length ? [link(counted(line.kernels.length, "kernel"), showKernels)] : [];
    return [
      [gradient ? "gradient of" : "from", [this.lineLink(line), ...kernels]],
      ["", line.code ? [element("code", {}, line.code)] : []],
    ];
  }

  // Whether the key was taken.
  press({ key, target, shiftKey, ctrlKey, metaKey, altKey }) {
    if (ctrlKey || metaKey || altKey || byId("help").open) return false;
    if (key === "Escape") {
      byId("search").value = "";
      document.activeElement.blur();
      this.search();
    } else if (key === "Enter" && !target.matches("button, select")) this.nextMatch(shiftKey ? -1 : 1);
    else if (target === byId("search")) return /^Arrow(Up|Down)/.test(key) && (target.blur() ?? this.tab.press(key));
    else if (target.matches("select") && key.startsWith("Arrow")) return false;
    else if (key === "/") byId("search").focus();
    else if (key === "?") byId("help").showModal();
    else if (/^[1-3]$/.test(key)) this.open(Object.keys(this.tabs)[key - 1]);
    else return this.tab.press(key);
    return true;
  }
}

readData().then((data) => new Page(data));
