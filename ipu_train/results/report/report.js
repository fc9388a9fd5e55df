// Opens a gallery's image, changes its label, and saves the table. Users' text is only ever set as text.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const viewer = document.getElementById("viewer");
const cards = [...document.querySelectorAll("button.card")];
// The labels that have been given, as a row's cells, by the card's number.
const edits = new Map();
let current = 0;
let isSaved = true;

const part = (name) => viewer.querySelector(`.${name}`);
const ownRow = (card) => card.new_row ?? data.table?.rows[card.row];
const ownCells = (number) => ownRow(data.cards[number]).slice(1, -2);
const cellsOf = (number) => edits.get(number) ?? ownCells(number);

function describe(cells) {
  if (data.input === "radio") return data.classes[data.choices.indexOf(cells[0])] ?? "none";
  if (data.input === "number") return cells.join(", ");
  return data.classes.filter((_, column) => cells[column] === "1").join(", ") || "no tag";
}

function makeInputs() {
  for (const [place, name] of data.classes.entries()) {
    const label = document.createElement("label");
    const input = Object.assign(document.createElement("input"), { type: data.input, name: "label" });
    if (data.input === "number") input.step = "any";
    else if (place < 10) label.append(Object.assign(document.createElement("kbd"), { textContent: (place + 1) % 10 }));
    label.append(input, name);
    input.addEventListener("change", readInputs);
    part("choices").append(label);
  }
}

const inputs = () => [...part("choices").querySelectorAll("input")];

function readInputs() {
  const all = inputs();
  if (data.input === "radio") setCells([data.choices[all.findIndex((x) => x.checked)]]);
  else if (data.input === "checkbox") setCells(all.map((x) => (x.checked ? "1" : "0")));
  else if (all.every((x) => x.value !== "")) setCells(all.map((x) => x.value));
}

function showInputs(cells) {
  for (const [place, input] of inputs().entries()) {
    if (data.input === "number") input.value = cells[place];
    else input.checked = data.input === "radio" ? cells[0] === data.choices[place] : cells[place] === "1";
  }
}

function setCells(cells) {
  const own = ownCells(current);
  if (cells.every((cell, column) => cell === own[column])) edits.delete(current);
  else edits.set(current, cells);
  isSaved = false;
  const isChanged = edits.has(current);
  cards[current].classList.toggle("changed", isChanged);
  cards[current].querySelector(".change").textContent = isChanged ? `Now: ${describe(cells)}` : "";
  document.getElementById("changes").textContent = `${edits.size} changed`;
  showInputs(cells);
}

function show(number) {
  if (viewer.contains(document.activeElement)) document.activeElement.blur(); // That takes a typed number.
  current = (number + cards.length) % cards.length;
  const card = data.cards[current];
  part("photo").src = cards[current].querySelector("img").src;
  part("heat").hidden = !card.heatmap;
  if (card.heatmap) part("heat").src = card.heatmap;
  part("caption").textContent = cards[current].querySelector(".verdict").textContent;
  part("path").textContent = card.name;
  part("editor").hidden = !data.table;
  if (data.table) showInputs(cellsOf(current));
  if (!viewer.open) viewer.showModal();
  viewer.focus();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.type === "number") return;
  const actions = { ArrowRight: () => show(current + 1), ArrowLeft: () => show(current - 1) };
  if (data.table) {
    actions.a = () => setCells(data.cards[current].suggested);
    actions.u = () => setCells(ownCells(current));
    if (/^\d$/.test(event.key) && data.input !== "number") {
      actions[event.key] = () => inputs()[(Number(event.key) + 9) % 10]?.click();
    }
  }
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
}

function save() {
  const rows = data.table.rows.slice();
  for (const [number, cells] of edits) {
    const card = data.cards[number];
    const own = ownRow(card);
    rows[card.row ?? rows.length] = [own[0], ...cells, ...own.slice(-2)];
  }
  const quoted = (cell) => (/[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [data.table.header, ...rows].map((row) => `${row.map(quoted).join(",")}\r\n`);
  // The mark tells a spreadsheet the encoding.
  const file = new Blob(["\ufeff", ...lines], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "corrected-labels.csv" }).click();
  isSaved = true;
}

for (const [number, card] of cards.entries()) card.addEventListener("click", () => show(number));
viewer.addEventListener("keydown", onKey);
viewer.addEventListener("click", (event) => event.target === viewer && viewer.close());
part("previous").addEventListener("click", () => show(current - 1));
part("next").addEventListener("click", () => show(current + 1));
part("close").addEventListener("click", () => viewer.close());
if (data.table) {
  makeInputs();
  part("accept").addEventListener("click", () => setCells(data.cards[current].suggested));
  part("undo").addEventListener("click", () => setCells(ownCells(current)));
  document.getElementById("save").addEventListener("click", save);
  window.addEventListener("beforeunload", (event) => edits.size && !isSaved && event.preventDefault());
}
