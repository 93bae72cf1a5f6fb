"use strict";

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function setUpTable() {
  const ROWS_PER_BODY = 100;
  const table = document.querySelector("table");
  const headers = [...table.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  const [filter, onlyMisses] = ["filter", "only-misses"].map(byId);
  const functions = [];
  for (const row of table.querySelectorAll("tbody tr")) {
    if (row.className === "variant") functions.at(-1).variants.push({ row });
    else functions.push({ row, variants: [], button: row.querySelector("button") });
  }
  const byRow = new Map(functions.map((each) => [each.row, each]));
  const isOpen = (each) => each.button?.getAttribute("aria-expanded") === "true";

  function matches(each, wanted) {
    each.text ??= [...each.row.querySelectorAll("td:first-child, .miss")].map((cell) => cell.textContent).join("\n").toLowerCase();
    return each.text.includes(wanted);
  }

  const hasMissed = (variant) => (variant.hasMissed ??= variant.row.querySelector(".miss") !== null);

  // A function that matches keeps all its variants.
  function variantsOf(each, wanted) {
    const variants = onlyMisses.checked ? each.variants.filter(hasMissed) : each.variants;
    return !wanted || matches(each, wanted) ? variants : variants.filter((variant) => matches(variant, wanted));
  }

  const wantedText = () => filter.value.trim().toLowerCase();

  function bodiesOf(rows) {
    const bodies = [];
    for (let first = 0; first < rows.length; first += ROWS_PER_BODY) {
      bodies.push(document.createElement("tbody"));
      bodies.at(-1).append(...rows.slice(first, first + ROWS_PER_BODY));
    }
    return bodies;
  }

  function show() {
    const wanted = wantedText();
    const isNamed = (each) => !onlyMisses.checked && (!wanted || matches(each, wanted));
    const shown = functions.filter((each) => isNamed(each) || variantsOf(each, wanted).length);
    const rows = shown.flatMap((each) => [each, ...(isOpen(each) ? variantsOf(each, wanted) : [])]);
    for (const body of [...table.tBodies]) body.remove();
    table.append(...bodiesOf(rows.map((each) => each.row)));
    const all = `${functions.length.toLocaleString("en")} function${functions.length === 1 ? "" : "s"}`;
    byId("shown").textContent = wanted || onlyMisses.checked ? `${shown.length.toLocaleString("en")} of ${all}` : all;
  }

  // A filter opens what it has matched. Without one, the functions are as the reader left them.
  function applyFilter() {
    const wanted = wantedText();
    for (const each of functions) {
      const isFound = onlyMisses.checked || (wanted !== "" && variantsOf(each, wanted).length > 0);
      each.button?.setAttribute("aria-expanded", isFound || (each.isChosen ?? functions.length === 1));
    }
    show();
  }

  // The state of the history's entry outlasts going elsewhere and Back, where a field's own value comes too late.
  function filterChanged() {
    history.replaceState({ filter: filter.value, onlyMisses: onlyMisses.checked }, "");
    applyFilter();
  }

  function restoreFilter() {
    if (history.state) [filter.value, onlyMisses.checked] = [history.state.filter, history.state.onlyMisses];
    applyFilter();
  }

  // This leaves the other rows in their bodies, so that the page does not move under the pointer.
  function toggle(each) {
    each.isChosen = !isOpen(each);
    each.button.setAttribute("aria-expanded", each.isChosen);
    if (!isOpen(each)) {
      for (const { row } of each.variants) row.remove();
      for (const body of [...table.tBodies]) if (!body.firstElementChild) body.remove();
      return;
    }
    const rows = variantsOf(each, wantedText()).map((variant) => variant.row);
    if (rows.length <= ROWS_PER_BODY) return each.row.after(...rows);
    for (let next = each.row.nextElementSibling; next; next = next.nextElementSibling) rows.push(next);
    each.row.parentElement.after(...bodiesOf(rows));
  }

  function sortBy(header) {
    const column = header.cellIndex;
    const was = header.getAttribute("aria-sort");
    const isAscending = was ? was === "descending" : column === 0;
    for (const each of headers) each.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
    const compare = column ? (a, b) => a - b : collator.compare;
    for (const list of [functions, ...functions.map((each) => each.variants)].filter((list) => list.length > 1)) {
      for (const each of list) {
        const cell = each.row.children[column];
        // A variant's name is its signature, which follows its key.
        if (column) each.value = Number(cell.textContent.replaceAll(",", "")) || 0;
        else each.value = (each.variants ? cell : cell.lastChild).textContent;
      }
      list.sort((a, b) => compare(a.value, b.value) * (isAscending ? 1 : -1));
    }
    show();
  }

  table.addEventListener("click", ({ target }) => {
    const header = target.closest("th");
    const each = byRow.get(target.closest("tr"));
    if (header) sortBy(header);
    else if (each?.button && (target === each.button || getSelection().isCollapsed)) toggle(each);
  });
  for (const field of [filter, onlyMisses]) field.addEventListener("input", filterChanged);
  addEventListener("pageshow", ({ persisted }) => persisted || restoreFilter());
  addEventListener("popstate", restoreFilter);
  restoreFilter();
}

// Times are in microseconds since the run began.
function setUpTimeline() {
  const NARROWEST = 100;
  const REACH_PIXELS = 3;
  const { lanes, captions } = JSON.parse(byId("drawing").textContent);
  const [box, ticks, tooltip] = ["lanes", "ticks", "tooltip"].map(byId);
  const phases = [...byId("legend").children].map((key) => ({
    name: key.textContent,
    className: key.className,
    colour: getComputedStyle(key).getPropertyValue("--phase"),
  }));
  const spansOf = new Map([...box.querySelectorAll("canvas")].map((canvas, index) => [canvas, lanes[index]]));
  const whole = lanes.reduce((end, spans) => Math.max(end, spans.at(-1)[0] + spans.at(-1)[1]), NARROWEST);
  const visible = new Set();
  let [from, length] = [0, whole];
  let drag = null;
  let chosen = null; // The span that the keyboard is at.

  function duration(time) {
    if (time < 1e3) return `${time} µs`;
    return time < 1e6 ? `${(time / 1e3).toFixed(1)} ms` : `${(time / 1e6).toFixed(2)} s`;
  }

  function timeAt(x) {
    const { left, width } = ticks.getBoundingClientRect();
    return from + clamp((x - left) / width, 0, 1) * length;
  }

  function drawTicks(width) {
    const least = (length * 80) / width;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= least);
    const digits = Math.max(0, 6 - Math.floor(Math.log10(step)));
    ticks.replaceChildren();
    for (let time = Math.ceil(from / step) * step; time < from + length - least / 2; time += step) {
      const tick = ticks.appendChild(element("span", `${(time / 1e6).toFixed(digits)} s`));
      tick.style.left = `${(100 * (time - from)) / length}%`;
    }
  }

  // By measuring, since a letter of Chinese is twice as wide as one of English.
  function fitted(pen, name, room) {
    if (pen.measureText(name).width <= room) return name;
    const letters = [...name].slice(0, room / 5);
    while (letters.length && pen.measureText(`${letters.join("")}…`).width > room) letters.pop();
    return `${letters.join("")}…`;
  }

  function drawLane(canvas, width, height) {
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    const scale = width / length;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px monospace", textBaseline: "middle" });
    for (const own of spansOf.get(canvas)) {
      const [start, span, phase, caption] = own;
      if (start + span < from || start > from + length) continue;
      const left = Math.max((start - from) * scale, 0);
      const size = Math.min((start + span - from) * scale, width) - left;
      pen.fillStyle = phases[phase].colour;
      pen.fillRect(left, 0, size > 4 ? size - 1 : Math.max(size, 0.5), height);
      pen.fillStyle = "#000";
      if (own === chosen && canvas === document.activeElement) pen.strokeRect(left + 0.5, 1.5, Math.max(size - 2, 1), height - 3);
      if (size > 36) pen.fillText(fitted(pen, captions[caption][0], size - 8), left + 4, height / 2 + 1);
    }
    if (drag) {
      pen.fillStyle = "#8888";
      pen.fillRect((timeAt(drag.from) - from) * scale, 0, (timeAt(drag.to) - timeAt(drag.from)) * scale, height);
    }
  }

  function draw() {
    const width = ticks.clientWidth;
    if (!width) return;
    for (const canvas of visible) drawLane(canvas, width, canvas.clientHeight);
    drawTicks(width);
  }

  function view(start, span) {
    length = clamp(span, NARROWEST, whole);
    from = clamp(start, 0, whole - length);
    describeChosen();
    draw();
  }

  function zoom(factor, around = chosen ? chosen[0] + chosen[1] / 2 : from + length / 2) {
    const span = clamp(length * factor, NARROWEST, whole);
    view(around - ((around - from) * span) / length, span);
  }

  function describe({ target, clientX, clientY }) {
    const time = timeAt(clientX);
    let [nearest, distance] = [null, (REACH_PIXELS * length) / ticks.clientWidth];
    for (const span of spansOf.get(target) ?? []) {
      const away = Math.max(span[0] - time, time - span[0] - span[1]);
      if (away < distance) [nearest, distance] = [span, away];
    }
    tooltip.hidden = !nearest;
    if (nearest) showTooltip(nearest, clientX, clientY);
  }

  function describeChosen() {
    const canvas = document.activeElement;
    tooltip.hidden = !spansOf.get(canvas)?.includes(chosen);
    if (tooltip.hidden) return;
    const { left, top, width, height } = canvas.getBoundingClientRect();
    showTooltip(chosen, left + clamp((chosen[0] - from) / length, 0, 1) * width, top + height / 2);
  }

  function choose(span) {
    chosen = span;
    const isInSight = span[0] + span[1] > from && span[0] < from + length;
    view(isInSight ? from : span[0] - length / 4, length);
  }

  function showTooltip([start, span, phase, caption], clientX, clientY) {
    const [name, ...details] = captions[caption];
    const what = `${phases[phase].name} for ${duration(span)}, at ${(start / 1e6).toFixed(3)} s`;
    tooltip.replaceChildren(...[name, what, ...details].map((line) => element("p", line)));
    tooltip.children[1].className = phases[phase].className;
    const { offsetWidth, offsetHeight } = tooltip;
    tooltip.style.left = `${clamp(clientX + 12, 0, document.documentElement.clientWidth - offsetWidth - 8)}px`;
    tooltip.style.top = `${clientY + offsetHeight + 24 > innerHeight ? clientY - offsetHeight - 12 : clientY + 18}px`;
  }

  const keys = {
    ArrowLeft: () => view(from - length / 4, length),
    ArrowRight: () => view(from + length / 4, length),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => view(0, whole),
  };
  for (const button of document.querySelectorAll("[data-key]")) button.addEventListener("click", keys[button.dataset.key]);
  box.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const spans = spansOf.get(event.target);
    const at = spans?.indexOf(chosen);
    const place = spans && { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length }[event.key];
    if (event.key === "Escape") tooltip.hidden = true;
    if (place === undefined) return keys[event.key]?.();
    event.preventDefault();
    choose(spans[clamp(place, 0, spans.length - 1)]);
  });
  box.addEventListener("focusin", ({ target }) => {
    const spans = target.matches(":focus-visible") && spansOf.get(target);
    if (spans) choose(spans.find(([start, span]) => start + span > from) ?? spans[0]);
  });
  box.addEventListener("focusout", () => {
    [chosen, tooltip.hidden] = [null, true];
    draw();
  });
  box.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100), timeAt(event.clientX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) view(from + (event.deltaX * length) / ticks.clientWidth, length);
    else return;
    event.preventDefault();
  });
  box.addEventListener("pointerdown", (event) => {
    if (!spansOf.has(event.target) || event.button) return;
    drag = { from: event.clientX, to: event.clientX };
    event.target.setPointerCapture(event.pointerId);
    describe(event);
  });
  box.addEventListener("pointermove", (event) => {
    if (!drag) return describe(event);
    drag.to = event.clientX;
    draw();
  });
  box.addEventListener("lostpointercapture", () => {
    const ends = drag && Math.abs(drag.to - drag.from) > 2 * REACH_PIXELS && [timeAt(drag.from), timeAt(drag.to)];
    drag = null;
    if (ends) view(Math.min(...ends), Math.abs(ends[1] - ends[0]));
    else draw();
  });
  box.addEventListener("pointercancel", () => (drag = null));
  // A finger leaves as soon as it has tapped.
  box.addEventListener("pointerleave", (event) => (tooltip.hidden ||= event.pointerType !== "touch"));
  addEventListener("scroll", describeChosen, true);

  // Only lanes in sight hold pixels, since a run can have thousands of threads.
  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      visible[isIntersecting ? "add" : "delete"](target);
      target.width = 0;
    }
    draw();
  }, { root: box });
  for (const canvas of spansOf.keys()) watcher.observe(canvas);
  new ResizeObserver(draw).observe(ticks);
}

// A box is its label, its operations, and the boxes under it.
function setUpFlames() {
  const NARROWEST = 0.004;
  const OWN_LEVELS = 4;
  const flames = JSON.parse(byId("flames").textContent);
  const [graph, choice, status] = ["flame", "flame-of", "flame-box"].map(byId);

  function boxFor(path, zoomed) {
    const [label, operations, inner] = path.at(-1);
    const isAbove = path.length < zoomed.length;
    const button = element("button", label);
    const share = ((100 * operations) / path[0][1]).toFixed(1);
    button.title = `${label}: ${operations.toLocaleString("en")} operation${operations === 1 ? "" : "s"}, ${share}%`;
    button.className = isAbove ? "above" : path.length > OWN_LEVELS ? "library" : "own";
    if (path.length === zoomed.length) button.setAttribute("aria-current", "true");
    button.addEventListener("click", () => draw(path).focus({ preventScroll: true }));
    for (const event of ["pointerenter", "focus"]) button.addEventListener(event, () => (status.textContent = button.title));
    const [box, row] = [element("div"), element("div")];
    for (const each of isAbove ? [zoomed[path.length]] : inner.filter((each) => each[1] >= NARROWEST * zoomed.at(-1)[1])) {
      row.appendChild(boxFor([...path, each], zoomed)).style.width = isAbove ? "100%" : `${(100 * each[1]) / operations}%`;
    }
    row.className = "row";
    box.append(button, row);
    return box;
  }

  function draw(zoomed) {
    graph.replaceChildren(boxFor(zoomed.slice(0, 1), zoomed));
    const current = graph.querySelector("[aria-current]");
    status.textContent = current.title;
    return current;
  }

  choice.addEventListener("change", () => draw([flames[choice.selectedIndex]]));
  draw([flames[choice.selectedIndex]]);
}

setUpTable();
setUpTimeline();
if (byId("flames")) setUpFlames();
