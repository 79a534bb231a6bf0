function drawChart(element) {
  const {data, layout} = JSON.parse(element.dataset.figure);
  for (const menu of layout.updatemenus ?? []) addSwitches(element, menu.buttons);
  delete layout.updatemenus;
  // A finger on a chart scrolls the page. Plotly would take it for a drag that zooms.
  if (matchMedia("(any-pointer: coarse)").matches) layout.dragmode = false;
  const names = element.parentElement.querySelector(".rows");
  if (names) alignWithNames(element, names, data[0], layout);
  Plotly.newPlot(element, data, layout, {responsive: true, displayModeBar: false}).then(() => {
    thinLabels(element);
    element.on("plotly_afterplot", () => thinLabels(element));
    element.classList.add("drawn");
    if (!names) return;
    new ResizeObserver(() => {
      alignWithNames(element, names, element.data[0], element.layout);
      Plotly.react(element, element.data, element.layout);
    }).observe(names);
  });
}

// Plotly's own buttons neither wrap nor take the keyboard.
function addSwitches(element, buttons) {
  const row = Object.assign(document.createElement("div"), {className: "switches"});
  for (const {label, method, args} of buttons) {
    const button = makeButton(label, () => {
      for (const each of row.children) each.setAttribute("aria-pressed", each === button);
      Plotly[method](element, ...args);
    });
    button.className = "plain";
    button.setAttribute("aria-pressed", !row.children.length);
    row.append(button);
  }
  element.parentElement.before(row);
}

// The browser wraps each row's name, which plotly cannot. Each point then goes below its name.
function alignWithNames(element, names, trace, layout) {
  trace.y = [...names.children].map(name => name.offsetTop + name.offsetHeight - 7);
  layout.yaxis = {...layout.yaxis, tickvals: trace.y, range: [names.offsetHeight, 0]};
  layout.height = names.offsetHeight + layout.margin.b;
  element.style.height = `${layout.height}px`;
}

// Where there is no room for every tick and remark, those that would be cut off or overprinted give way.
function thinLabels(element) {
  const frame = element.getBoundingClientRect();
  const boxOf = label => label.getBoundingClientRect();
  const taken = [...element.querySelectorAll(".legendtext, .xtitle, .ytitle")].map(boxOf);
  const overlap = (a, b) => a.left < b.right + 5 && b.left < a.right + 5 && a.top < b.bottom && b.top < a.bottom;
  for (const selector of [".ytick text", ".xtick text", ".annotation-text", ".textpoint text"]) {
    for (const label of element.querySelectorAll(selector)) {
      const box = boxOf(label);
      const isInside = box.left >= frame.left && box.right <= frame.right && box.top >= frame.top;
      const hasRoom = isInside && !taken.some(other => overlap(box, other));
      label.style.visibility = hasRoom ? "" : "hidden";
      if (hasRoom) taken.push(box);
    }
  }
}
