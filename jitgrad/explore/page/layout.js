// Takes a graph as each node's sources, with sources first. Gives each node a row and a place across it.
// Every step is a sweep over the edges or a sort of one row, so that a large model is laid out at once.
"use strict";

const SWEEPS = 4; // down and up again; more move nothing that the eye would see

function readersOf(sources) {
  const readers = sources.map(() => []);
  sources.forEach((list, node) => list.forEach((source) => readers[source].push(node)));
  return readers;
}

// A node lies just under its sources, unless it is nearer to the inputs than to its readers. So a weight, and what
// is made of it alone, sinks to the layer that uses it.
function rowsOf(depths, readers) {
  const rows = [...depths];
  for (let node = rows.length - 1; node >= 0; node--) {
    if (!readers[node].length) continue;
    const latest = readers[node].reduce((row, reader) => Math.min(row, rows[reader] - 1), Infinity);
    const follows = readers[node].every((reader) => rows[reader] > depths[reader]);
    if (follows || latest >= 2 * depths[node]) rows[node] = latest;
  }
  return rows;
}

// The places nearest to the wanted ones, which ascend, that are at least 1 apart: neighbours that clash form a block.
function spread(wanted) {
  const blocks = [];
  wanted.forEach((place, number) => {
    let block = { sum: place - number, count: 1 };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).count > block.sum / block.count) {
      const last = blocks.pop();
      block = { sum: block.sum + last.sum, count: block.count + last.count };
    }
    blocks.push(block);
  });
  const starts = blocks.flatMap((block) => Array(block.count).fill(block.sum / block.count));
  return starts.map((start, number) => start + number);
}

// A longest chain. It is drawn as a straight line, or a deep model would drift sideways.
function spineOf(sources, depths) {
  const deepest = (nodes) => nodes.reduce((best, node) => (depths[node] > depths[best] ? node : best), nodes[0]);
  const spine = new Set();
  for (let node = deepest([...sources.keys()]); node !== undefined; node = deepest(sources[node])) spine.add(node);
  return spine;
}

function layOut(sources) {
  const readers = readersOf(sources);
  const depths = [];
  for (const list of sources) depths.push(list.reduce((depth, source) => Math.max(depth, depths[source] + 1), 0));
  const rows = rowsOf(depths, readers);
  const spine = spineOf(sources, depths);
  const layers = Array.from({ length: rows.reduce((most, row) => Math.max(most, row + 1), 0) }, () => []);
  const columns = rows.map((row, node) => layers[row].push(node) - 1);

  // A node is drawn to its neighbours, and most to the near ones. Inputs follow their readers and pull at nothing.
  function settle(layer, neighbours) {
    const wanted = new Map();
    for (const node of layer) {
      let sum = 0;
      let total = 0;
      for (const other of neighbours[node]) {
        const weight = sources[other].length ? 1 / (rows[other] - rows[node]) ** 2 : 1e-3;
        sum += weight * columns[other];
        total += weight;
      }
      wanted.set(node, total ? sum / total : columns[node]);
    }
    layer.sort((one, other) => wanted.get(one) - wanted.get(other) || one - other);
    const middle = layer.find((node) => spine.has(node));
    const others = layer.filter((node) => node !== middle);
    const places = others.map((node) => wanted.get(node));
    // Those that want the spine's own place share its two sides.
    const under = (limit) => places.filter((place) => place < limit).length;
    const split = Math.floor((under(-0.5) + under(0.5)) / 2);
    const left = () => spread(places.slice(0, split)).map((place, number) => Math.min(place, number - split));
    const right = () => spread(places.slice(split)).map((place, number) => Math.max(place, number + 1));
    const found = middle === undefined ? spread(places) : [...left(), ...right()];
    others.forEach((node, number) => (columns[node] = found[number]));
    if (middle !== undefined) columns[middle] = 0;
    layer.sort((one, other) => columns[one] - columns[other]);
  }

  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    layers.forEach((layer) => settle(layer, sources));
    [...layers].reverse().forEach((layer) => settle(layer, readers));
  }
  return { rows, columns, layers, readers, spine };
}
