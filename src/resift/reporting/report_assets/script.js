"use strict";
// Users' text reaches the document only through text nodes and `title`.

const PAGE_SIZE = 50;
const getElement = (id) => document.getElementById(id);
const report = JSON.parse(getElement("index").textContent);
const hasBaseline = report.runs.length > 1;
const documentParsed = new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));
const blockCache = new Map();
let runIndex = report.runs.length - 1;
let listedQueries = [];

report.queries.forEach((query, index) => (query.index = index));

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

async function decodeBlock(id) {
  await documentParsed;
  const bytes = Uint8Array.from(atob(getElement(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function loadItem(kind, index) {
  const id = `${kind}-${Math.floor(index / report.blockSize)}`;
  if (!blockCache.has(id)) blockCache.set(id, decodeBlock(id));
  return (await blockCache.get(id))[index % report.blockSize];
}

/** The change from the baseline. With a single run, its value. */
function getChange(query) {
  return query.values[runIndex] - (hasBaseline ? query.values[0] : 0);
}

function formatChange(change) {
  return change ? `${change > 0 ? "+" : "−"}${Math.abs(change).toFixed(3)}` : "0";
}

function getDirectionClass(change) {
  return change > 0 ? "gain" : change < 0 ? "loss" : "note";
}

function isRelevant(passage) {
  return passage.grade !== null && passage.grade >= report.relevanceLevel;
}

function renderLabel(passage) {
  if (passage.grade === null) return createElement("span", "badge unjudged", "unjudged");
  // Below the relevance level, a positive grade still adds to nDCG.
  const name = isRelevant(passage) ? "relevant" : passage.grade > 0 ? "partly relevant" : "not relevant";
  return createElement("span", `badge ${isRelevant(passage) ? "relevant" : ""}`, `${name}, grade ${passage.grade}`);
}

/** The rank of a passage in the other column. */
function renderMovement(passage, column) {
  const [before, after] = [passage.ranks[0], passage.ranks[runIndex]];
  let text = column ? `was ${before ?? "not retrieved"}` : `now ${after ?? "not retrieved"}`;
  const rise = before === after ? 0 : (before ?? Infinity) - (after ?? Infinity);
  text = rise ? `${rise > 0 ? "▲" : "▼"} ${text}` : "same rank";
  return createElement("span", `movement ${isRelevant(passage) ? getDirectionClass(rise) : "note"}`, text);
}

function renderText({ content, window: range }) {
  const characters = Array.from(content.text); // Offsets count code points, as in Python.
  const [start, end] = range ?? [0, 0];
  const prefix = (content.startsLate ? "…" : "") + characters.slice(0, start).join("");
  const text = createElement("p", `text ${start ? "has-prefix" : ""}`, createElement("span", "prefix", prefix));
  if (range) {
    text.append(createElement("mark", "", characters.slice(start, end).join("")));
    text.lastChild.title = "The window that scored best";
  }
  text.append(characters.slice(end).join("") + (content.endsEarly ? "…" : ""));
  text.dir = "auto";
  text.tabIndex = 0;
  text.addEventListener("click", () => getSelection().isCollapsed && text.classList.toggle("expanded"));
  text.addEventListener("keydown", (event) => event.key === "Enter" && text.classList.toggle("expanded"));
  return text;
}

function renderPassage(passage, rank, movement) {
  const heading = createElement("div", "passage-heading", renderLabel(passage), movement);
  heading.append(createElement("span", "id", passage.id));
  const item = createElement("li", isRelevant(passage) ? "relevant" : "");
  item.append(createElement("span", "rank", rank ?? "–"), heading, passage.content ? renderText(passage) : "");
  return item;
}

function renderSection(className, heading, items, emptyText) {
  const list = items.length ? createElement("ol", "", ...items) : createElement("p", "note", emptyText);
  return createElement("section", className, createElement("h3", "", heading), list);
}

function isInTop(passage, column) {
  return (passage.ranks[column] ?? Infinity) <= report.topK;
}

function renderRanking(passages, column) {
  const items = passages
    .filter((passage) => isInTop(passage, column))
    .sort((first, second) => first.ranks[column] - second.ranks[column])
    .map((passage) => renderPassage(passage, passage.ranks[column], hasBaseline ? renderMovement(passage, column) : ""));
  const prefix = hasBaseline ? (column ? "After: " : "Before: ") : "";
  return renderSection(column ? "after" : "before", prefix + report.runs[column], items, "No hits.");
}

function renderLowerRelevant(passages) {
  const items = passages
    .filter((passage) => isRelevant(passage) && !isInTop(passage, 0) && !isInTop(passage, runIndex))
    .sort((first, second) => (first.ranks[runIndex] ?? 1e12) - (second.ranks[runIndex] ?? 1e12))
    .map((passage) => {
      const rank = passage.ranks[runIndex];
      const isAbsent = rank === null && passage.ranks[0] === null;
      const movement = hasBaseline ? renderMovement(passage, rank === null ? 0 : runIndex) : "";
      return renderPassage(passage, rank, isAbsent ? createElement("span", "movement note", "not retrieved") : movement);
    });
  return items.length ? renderSection("lower", `Some relevant passages outside the top ${report.topK}`, items) : "";
}

async function expandQuery(details, query) {
  const passages = await loadItem("rankings", query.index);
  for (const passage of passages) {
    if ("excerpt" in passage) passage.content = await loadItem("excerpts", passage.excerpt);
  }
  const rankings = (hasBaseline ? [0, runIndex] : [0]).map((column) => renderRanking(passages, column));
  details.append(createElement("div", "rankings", ...rankings, renderLowerRelevant(passages)));
}

function renderQuery(query) {
  const name = createElement("span", "query", createElement("bdi", "", query.text || query.id));
  if (query.text) name.append(" ", createElement("span", "id", query.id));
  const summary = createElement("summary", "query-row", name);
  for (const column of hasBaseline ? [0, runIndex] : [0]) {
    summary.append(createElement("span", "number", query.values[column].toFixed(3)));
  }
  if (hasBaseline) {
    const change = getChange(query);
    summary.append(createElement("span", `number change ${getDirectionClass(change)}`, formatChange(change)));
  }
  const details = createElement("details", "", summary);
  details.addEventListener("toggle", () => expandQuery(details, query), { once: true });
  return details;
}

function appendPage() {
  const list = getElement("queries");
  list.append(...listedQueries.slice(list.childElementCount, list.childElementCount + PAGE_SIZE).map(renderQuery));
  const [shown, total] = [list.childElementCount, listedQueries.length].map((count) => count.toLocaleString("en"));
  document.querySelector("[role=status]").textContent = `Queries shown: ${shown} of ${total}.`;
  getElement("more").hidden = list.childElementCount === listedQueries.length;
}

function listQueries() {
  const filter = getElement("filter").value.trim().toLowerCase();
  const sign = getElement("order").selectedIndex ? -1 : 1;
  listedQueries = report.queries
    .filter((query) => `${query.text}\n${query.id}`.toLowerCase().includes(filter))
    .sort((first, second) => sign * (getChange(first) - getChange(second)));
  getElement("queries").replaceChildren();
  appendPage();
}

function drawDistribution() {
  const changes = report.queries.map(getChange).sort((first, second) => first - second);
  const [low, high] = [Math.min(changes[0], 0), Math.max(changes.at(-1), 0)];
  const figure = getElement("distribution");
  figure.hidden = !hasBaseline || low === high;
  figure.querySelector("svg").setAttribute("viewBox", `0 ${-high} ${changes.length} ${high - low || 1}`);
  figure.querySelector(".grid").setAttribute("d", `M0,0H${changes.length}`);
  for (const [selector, clamp] of [[".gain", Math.max], [".loss", Math.min]]) {
    const steps = changes.map((change) => `V${-clamp(change, 0).toFixed(4)}h1`);
    figure.querySelector(selector).setAttribute("d", `M0,0${steps.join("")}V0Z`);
  }
  getElement("distribution-caption").textContent =
    `Each query's change in ${report.measure}, from ${formatChange(changes[0])} to ${formatChange(changes.at(-1))}.`;
}

function selectRun() {
  runIndex = hasBaseline ? getElement("run").selectedIndex + 1 : 0;
  drawDistribution();
  listQueries();
}

function initializeControls() {
  const orders = hasBaseline ? ["Largest losses first", "Largest gains first"] : ["Lowest first", "Highest first"];
  const columns = hasBaseline ? ["Before", "After", "Change"] : [report.measure];
  getElement("order").append(...orders.map((name) => new Option(name)));
  getElement("run").append(...report.runs.slice(1).map((name) => new Option(name)));
  getElement("run").selectedIndex = report.runs.length - 2;
  getElement("run-control").hidden = report.runs.length < 3;
  getElement("query-header").append(
    createElement("span", "", hasBaseline ? `Query, and its ${report.measure}` : "Query"),
    ...columns.map((name) => createElement("span", "number", name)),
  );
  getElement("run").addEventListener("change", selectRun);
  getElement("order").addEventListener("change", listQueries);
  getElement("filter").addEventListener("input", listQueries);
  getElement("more").addEventListener("click", appendPage);
}

initializeControls();
selectRun();
