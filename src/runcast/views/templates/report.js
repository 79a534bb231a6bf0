// Brings a report to life. Without scripts it shows every row and column, and no chart.
function startReport() {
  document.querySelectorAll("[data-brief]").forEach(shortenTable);
  document.querySelectorAll("pre").forEach(keepFlagsWhole);
  if (navigator.clipboard) document.querySelectorAll("pre").forEach(addCopyButton);
  document.querySelectorAll(".chart").forEach(drawChart);
}

function makeButton(text, onclick) {
  return Object.assign(document.createElement("button"), {type: "button", textContent: text, onclick});
}

// It keeps the rows that the report chose for a terminal. A phone has room for fewer.
function shortenTable(card) {
  if (card.querySelector(".tree")) return;  // its first rows are only one branch
  const rows = [...card.querySelectorAll("tbody tr")];
  const chosen = rows.filter(row => !row.hasAttribute("data-detail"));
  const most = matchMedia("(max-width: 640px)").matches ? 3 : 12;
  const kept = chosen.length <= most + 2 ? chosen : chosen.slice(0, most);
  const isLong = kept.length < rows.length;
  const hidden = [...rows.filter(row => !kept.includes(row)), ...card.querySelectorAll(":is(th, td)[data-detail]")];
  if (!hidden.length) return;
  for (const each of hidden) each.hidden = true;
  const more = makeButton(isLong ? `Show all ${rows.length} rows` : "Show more columns", () => {
    for (const each of hidden) each.hidden = false;
    more.remove();
  });
  more.className = "plain more";
  card.querySelector(".scroll").after(more);
}

// A browser would wrap a line after a flag's hyphen.
function keepFlagsWhole(code) {
  const whole = flag => Object.assign(document.createElement("span"), {className: "unbroken", textContent: flag});
  const parts = code.textContent.split(/(--[\w-]{1,34})/);
  code.replaceChildren(...parts.map((part, at) => (at % 2 ? whole(part) : part)));
}

function addCopyButton(code) {
  const copy = makeButton("Copy", async () => {
    await navigator.clipboard.writeText(code.textContent);
    copy.textContent = "Copied";
  });
  copy.className = "plain copy";
  code.parentElement.prepend(copy);
}
