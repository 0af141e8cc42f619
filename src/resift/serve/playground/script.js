// User input is inserted only as text nodes, never as markup.
const getElement = (id) => document.getElementById(id);

function splitPassages(text) {
  const separator = /\n\s*\n/.test(text.trim()) ? /\n\s*\n/ : "\n";
  return text.split(separator).map((passage) => passage.trim()).filter(Boolean);
}

async function requestJson(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${getElement("key").value}` },
    body: body && JSON.stringify(body),
  });
  const reply = await response.json();
  if (response.status === 401) {
    getElement("key-field").hidden = false;
    getElement("key").focus();
    throw new Error("Enter this server's API key.");
  }
  if (!response.ok) throw new Error(reply.message);
  return reply;
}

async function loadModels() {
  if (getElement("model").length) return;
  const names = (await requestJson("v1/models")).data.map((model) => model.id);
  const makeOptions = () => names.map((name) => new Option(name, name));
  getElement("model").replaceChildren(...makeOptions());
  getElement("second-model").replaceChildren(new Option("None", ""), ...makeOptions());
  getElement("model-field").hidden = getElement("second-model-field").hidden = names.length < 2;
}

async function requestRanking(model, query, documents) {
  const { settings } = await requestJson(`info?${new URLSearchParams({ model })}`);
  // The page has no first stage, so it shows the model's own score for every passage.
  const untunedSettings = { top_n: 0, depth: documents.length, fuse_weight: 0, min_score: 0 };
  const startTime = performance.now();
  const { results } = await requestJson("v1/rerank", { model, query, documents, return_details: true, ...untunedSettings });
  const elapsedMs = Math.round(performance.now() - startTime);
  // A threshold on fused scores does not apply to the model's own.
  const modelThreshold = settings.fuse_weight ? null : settings.min_score;
  const threshold = Number(getElement("threshold").value || modelThreshold);
  return { model, results, elapsedMs, threshold };
}

// The best window says something only if the passage has other text, and reaches the threshold.
function renderText(passage, [start, end], isKept) {
  // A span counts code points, but string indices count UTF-16 units.
  const characters = Array.from(passage);
  const slice = (from, to) => characters.slice(from, to).join("");
  if (!isKept || end - start === characters.length) return [passage];
  const highlight = document.createElement("mark");
  highlight.textContent = slice(start, end);
  highlight.title = "The window that scored best";
  return [slice(0, start), highlight, slice(end)];
}

function renderResult(result, rank, previousRank, passage, threshold) {
  const item = getElement("result").content.cloneNode(true);
  const select = (selector) => item.querySelector(selector);
  const rankChange = previousRank - rank;
  select(".rank-change").textContent = rankChange > 0 ? `▲ ${rankChange}` : rankChange < 0 ? `▼ ${-rankChange}` : "=";
  select(".rank-change").classList.add(rankChange > 0 ? "up" : rankChange < 0 ? "down" : "same");
  select("meter").value = result.relevance_score;
  select(".score").textContent = result.relevance_score.toFixed(4);
  const isKept = result.relevance_score >= threshold;
  select("li").classList.toggle("below", !isKept);
  const notes = [`logit ${result.logit.toFixed(2)}`, `passage ${result.index + 1}`];
  if (result.truncated) notes.push("truncated");
  if (!isKept) notes.push("below the threshold");
  select(".note").textContent = notes.join(" · ");
  select(".text").append(...renderText(passage, result.span, isKept));
  return item;
}

// Rank changes are relative to the `baseline` ranking, or else to the input order.
function renderRanking({ model, results, elapsedMs, threshold }, passages, baseline) {
  const column = getElement("ranking").content.cloneNode(true);
  const baselineRanks = new Map(baseline?.results.map((result, rank) => [result.index, rank]));
  const keptCount = results.filter((result) => result.relevance_score >= threshold).length;
  column.querySelector("h2").textContent = model;
  column.querySelector(".summary").textContent = [
    `${elapsedMs} ms`,
    threshold ? `${keptCount} of ${results.length} reach the threshold of ${threshold}` : "no threshold",
    `arrows compare with ${baseline ? "the first model" : "the input order"}`,
  ].join(" · ");
  for (const [rank, result] of results.entries()) {
    const previousRank = baselineRanks.get(result.index) ?? result.index;
    column.querySelector("ol").append(renderResult(result, rank, previousRank, passages[result.index], threshold));
  }
  return column;
}

function setStatus(text, isError = false) {
  getElement("status").textContent = text;
  getElement("status").classList.toggle("error", isError);
}

getElement("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const passages = splitPassages(getElement("passages").value);
  getElement("send").disabled = true;
  getElement("rankings").replaceChildren();
  setStatus("Ranking…");
  try {
    await loadModels();
    let baseline;
    // One after the other, so that each time is that of one model.
    for (const model of [getElement("model").value, getElement("second-model").value].filter(Boolean)) {
      const ranking = await requestRanking(model, getElement("query").value, passages);
      getElement("rankings").append(renderRanking(ranking, passages, baseline));
      baseline = ranking;
    }
    for (const highlight of document.querySelectorAll("mark")) highlight.parentNode.scrollTop = highlight.offsetTop - 24;
    setStatus(`Ranked ${passages.length}.`);
  } catch (error) {
    setStatus(error.message, true);
  } finally {
    getElement("send").disabled = false;
  }
});

loadModels().catch((error) => setStatus(error.message, true));
