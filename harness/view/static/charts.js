// Draws the charts that charts.py describes, with uPlot. Every point is drawn, and none is averaged.

const COLOURS = 7;
const DASHES = [[], [7, 3], [2, 2], [9, 3, 2, 3], [4, 4], [12, 2], [6, 2, 2, 2, 2, 2], [2, 5]];
const REACH_PX = 10;
const FEW_POINTS = 60;
const STEP_TICKS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const charts = new Map();
const tooltip = document.body.appendChild(element("div", { id: "tooltip", role: "status", hidden: true }));
const unzoom = document.getElementById("unzoom");
const metricFilter = document.getElementById("metric-filter");
let allSteps;
let forks;
// The history's entry keeps what the reader chose, for Back and for a reload.
const view = { zoom: null, hidden: {}, filter: "", ...history.state };
const remember = () => history.replaceState(view, "");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const colourOf = (series) => themed(`--series-${series.style % COLOURS}`);
const dashOf = (series) => DASHES[series.style % DASHES.length];

// A value that lost digits keeps its zeros, so 1.00000 is not 1.
function written(value) {
  const rounded = value.toPrecision(6);
  return Number(rounded) === value ? String(value) : rounded;
}

function tick(value) {
  const clean = Number(value.toPrecision(10));
  const isExtreme = clean !== 0 && (Math.abs(clean) < 1e-3 || Math.abs(clean) >= 1e6);
  return isExtreme ? clean.toExponential() : String(clean);
}

// A curve that is flat but for rounding is drawn flat, against 0.
function padded(low, high) {
  if (high - low < 1e-6) [low, high] = low || high ? [Math.min(low, 0), Math.max(high, 0)] : [0, 1];
  const margin = Math.max(high - low, 1e-6) * 0.06;
  return [low - margin, high + margin];
}

function swatch(series) {
  const [svg, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const attributes = { d: "M0 4H24", stroke: colourOf(series), "stroke-width": 2, "stroke-dasharray": dashOf(series) };
  for (const [name, value] of Object.entries(attributes)) line.setAttribute(name, value);
  svg.classList.add("swatch");
  svg.append(line);
  return svg;
}

class Chart {
  constructor(key, title) {
    this.key = key;
    this.hiddenLabels = new Set(view.hidden[key]);
    this.title = title;
    this.area = element("div", { className: "plot", tabIndex: 0, role: "img" });
    this.area.ariaLabel = `${title}. The arrow keys read its points, and Enter opens one.`;
    this.legend = element("div", { className: "legend" });
    this.figure = element("figure", {}, element("figcaption", {}, title), this.area, this.legend);
    this.area.addEventListener("keydown", (event) => this.onKey(event));
    for (const name of ["blur", "mouseleave"]) this.area.addEventListener(name, () => this.point(null));
    // A run may have hundreds of metrics, so only the charts in sight are drawn.
    new IntersectionObserver((entries) => {
      this.isInSight = entries.at(-1).isIntersecting;
      if (this.isOutdated) this.draw();
    }, { rootMargin: "300px" }).observe(this.area);
    new ResizeObserver(() => this.plot?.setSize(this.size)).observe(this.area);
  }

  get size() {
    return { width: this.area.clientWidth, height: this.area.clientHeight };
  }

  get shown() {
    return this.series.filter((series) => !this.hiddenLabels.has(series.label));
  }

  update(series) {
    this.series = series;
    this.legend.replaceChildren(...series.map((each) => this.legendEntry(each)));
    this.draw();
  }

  legendEntry(series) {
    const label = series.label === this.title ? "" : `${series.label} `;
    const last = element("span", { className: "dim" }, written(series.values.at(-1)));
    const entry = element("button", { title: "Its last value. Click to hide or show it." }, swatch(series), label, last);
    entry.ariaPressed = !this.hiddenLabels.has(series.label);
    entry.onclick = () => {
      if (!this.hiddenLabels.delete(series.label)) this.hiddenLabels.add(series.label);
      entry.ariaPressed = !this.hiddenLabels.has(series.label);
      view.hidden[this.key] = [...this.hiddenLabels];
      remember();
      this.draw();
    };
    return entry;
  }

  draw() {
    this.isOutdated = !this.isInSight || this.isPressed; // A new step must not end a drag.
    if (this.isOutdated) return;
    this.plot?.destroy();
    // uPlot gets values below 10, as its axes fail on very large and very small ones.
    const largest = this.shown.flatMap((series) => series.values).reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    this.unit = 10 ** Math.max(-300, Math.floor(Math.log10(largest || 1)));
    const data = uPlot.join(this.series.map((series) => [series.steps, series.values.map((value) => value / this.unit)]));
    this.plot = new uPlot(this.options(), data, this.area);
    const over = this.plot.over;
    this.ring = over.appendChild(element("div", { className: "ring", hidden: true }));
    over.onmousemove = (event) => this.point(this.nearest(event));
    over.onmousedown = (event) => this.onPress(event);
    over.onclick = (event) => Math.abs(event.clientX - this.pressedAt) < 4 && this.open(this.pointed ?? this.nearest(event));
  }

  onPress(event) {
    this.pressedAt = event.clientX;
    this.isPressed = true;
    const release = () => {
      this.isPressed = false;
      if (this.isOutdated) this.draw();
    };
    addEventListener("mouseup", () => setTimeout(release), { once: true, capture: true }); // After its click.
  }

  // Keeps the tooltip on its step, as long as that is shown.
  pointAgain() {
    if (!this.pointed) return;
    const [first, last] = view.zoom ?? allSteps;
    const step = this.pointed.series.steps[this.pointed.position];
    const series = this.shown.find((each) => each.label === this.pointed.series.label);
    const position = series?.steps.indexOf(step) ?? -1;
    this.point(position >= 0 && first <= step && step <= last ? { series, position } : null);
  }

  markForks(plot) {
    plot.over.querySelectorAll(".fork").forEach((mark) => mark.remove());
    for (const step of forks.filter((step) => plot.scales.x.min <= step && step <= plot.scales.x.max)) {
      plot.over.appendChild(element("div", { className: "fork" }, "fork")).style.left = `${plot.valToPos(step, "x")}px`;
    }
  }

  options() {
    const [first, last] = view.zoom ?? allSteps;
    const line = { stroke: themed("--line"), width: 1 };
    const axis = { stroke: themed("--dim"), font: "11px system-ui", grid: line, ticks: { ...line, size: 3 }, gap: 2 };
    const yWidth = (plot, labels) => 12 + 7 * Math.max(4, ...(labels ?? []).map((label) => label.length));
    return {
      ...this.size,
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { x: false, y: false, points: { show: false }, drag: { setScale: false, dist: 4 } },
      scales: { x: { time: false, range: [first, last] }, y: { range: (plot, low, high) => padded(low, high) } },
      axes: [
        { ...axis, size: 22, incrs: STEP_TICKS },
        { ...axis, size: yWidth, space: 24, values: (plot, ticks) => ticks.map((value) => tick(value * this.unit)) },
      ],
      series: [{}, ...this.series.map((series) => ({
        show: !this.hiddenLabels.has(series.label),
        stroke: colourOf(series),
        dash: dashOf(series).map((length) => length * devicePixelRatio),
        width: 1.5,
        points: {
          show: series.steps.filter((step) => first <= step && step <= last).length <= FEW_POINTS,
          size: 5,
          fill: colourOf(series),
        },
      }))],
      hooks: {
        setSelect: [(plot) => this.onSelect(plot)],
        draw: [(plot) => this.markForks(plot)],
        ready: [() => this.pointAgain()],
      },
    };
  }

  onSelect(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    const steps = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
    setTimeout(() => setZoom(steps)); // After the click that ends the drag.
  }

  // By distance on the screen, so that a spike of one step among thousands can be hit.
  nearest(event) {
    const box = this.plot.over.getBoundingClientRect();
    const [first, last] = view.zoom ?? allSteps;
    let best = null;
    for (const series of this.shown) {
      series.steps.forEach((step, position) => {
        if (step < first || step > last) return;
        const across = Math.abs(this.plot.valToPos(step, "x") + box.left - event.clientX);
        const down = this.plot.valToPos(series.values[position] / this.unit, "y") + box.top - event.clientY;
        const distance = across > REACH_PX ? box.height + across + Math.abs(down) / box.height : Math.hypot(across, down);
        if (!best || distance < best.distance) best = { series, position, distance };
      });
    }
    return best;
  }

  point(pointed) {
    this.pointed = pointed;
    tooltip.hidden = !pointed;
    if (this.ring) this.ring.hidden = !pointed;
    if (!pointed) return;
    const step = pointed.series.steps[pointed.position];
    const left = this.plot.valToPos(step, "x");
    const top = this.plot.valToPos(pointed.series.values[pointed.position] / this.unit, "y");
    Object.assign(this.ring.style, { left: `${left}px`, top: `${top}px` });
    const lines = this.shown.filter((series) => series.steps.includes(step)).map((series) => {
      const value = element("span", { className: "value" }, written(series.values[series.steps.indexOf(step)]));
      return element("div", { className: series === pointed.series ? "nearest" : "" }, swatch(series), series.label, value);
    });
    tooltip.replaceChildren(element("b", {}, `step ${step}`), ...lines);
    const box = this.plot.over.getBoundingClientRect();
    const fitsRight = box.left + left + 14 + tooltip.offsetWidth < document.documentElement.clientWidth;
    tooltip.style.left = `${box.left + left + (fitsRight ? 14 : -14 - tooltip.offsetWidth)}px`;
    tooltip.style.top = `${Math.min(box.top + top, innerHeight - tooltip.offsetHeight - 4)}px`;
  }

  open(pointed) {
    if (pointed) location.href = `${pointed.series.link}&step=${pointed.series.steps[pointed.position]}`;
  }

  onKey(event) {
    if (event.key === "Enter") return this.open(this.pointed);
    const [along, between] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
    if (along === undefined || !this.shown.length) return;
    event.preventDefault();
    const [first, last] = view.zoom ?? allSteps;
    const from = this.pointed?.series.steps[this.pointed.position] ?? last;
    const series = this.shown.at((Math.max(0, this.shown.indexOf(this.pointed?.series)) + between) % this.shown.length);
    const position = Math.max(0, series.steps.findLastIndex((step) => step <= from)) + (this.pointed ? along : 0);
    if (first <= series.steps[position] && series.steps[position] <= last) this.point({ series, position });
  }
}

function setZoom(steps) {
  view.zoom = steps;
  remember();
  unzoom.hidden = !steps;
  charts.forEach((chart) => chart.draw());
}

function filterMetrics() {
  for (const figure of document.querySelectorAll("#metrics figure")) {
    figure.hidden = !figure.firstChild.textContent.toLowerCase().includes(view.filter.trim().toLowerCase());
  }
}

function load() {
  const { charts: described, curves, forks: steps } = JSON.parse(document.getElementById("chart-data").textContent);
  forks = steps;
  document.getElementById("curves").hidden = !described.length;
  const first = Math.min(...curves.map((curve) => curve.steps[0]));
  allSteps = [first, Math.max(first + 1, ...curves.map((curve) => curve.steps.at(-1)))];
  const current = new Set();
  const placed = new Map();
  for (const { section, title, series } of described) {
    const key = `${section} ${title}`;
    if (!charts.has(key)) {
      charts.set(key, new Chart(key, title));
      if (placed.has(section)) placed.get(section).after(charts.get(key).figure);
      else document.getElementById(section).prepend(charts.get(key).figure);
    }
    charts.get(key).update(series.map((each) => ({ ...each, ...curves[each.curve] })));
    placed.set(section, charts.get(key).figure);
    current.add(key);
  }
  for (const [key, chart] of charts) {
    if (current.has(key)) continue; // A resume takes steps back.
    if (chart.pointed) chart.point(null);
    chart.figure.remove();
    charts.delete(key);
  }
  filterMetrics();
}

unzoom.onclick = () => setZoom(null);
unzoom.hidden = !view.zoom;
if (metricFilter) {
  metricFilter.value = view.filter;
  metricFilter.oninput = () => {
    view.filter = metricFilter.value;
    remember();
    filterMetrics();
  };
}
document.addEventListener("refreshed", load);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", load);
load();
