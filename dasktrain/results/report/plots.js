// Plotting helpers, and the plots of a single step. All are SVG, as a browser may have no WebGL.

const MANY_POINTS = 1000;
const NAMED_CURVES = ["#e8780c", "#7c3aed", "#0f9d6b", "#db2777", "#0891b2", "#a16207"];

// Shortens and escapes a label, since Plotly reads labels as HTML. Hover texts need no escaping,
// because `showTooltip` shows them without Plotly.
function label(text, length = 40) {
  const letters = [...String(text)];
  const short =
    letters.length > length ? `${letters.slice(0, length - 1).join("")}…` : String(text);
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function axis(title, more) {
  const lines = { gridcolor: colour("line"), nticks: 8, zeroline: false, automargin: true };
  const text = label(title, 60);
  const numbers = { type: "linear", exponentformat: "power", minorloglabels: "complete" };
  return { title: { text, standoff: 8 }, ...numbers, ...lines, ...more };
}

// Plots are drawn one at a time, with a pause between them, so that the page stays responsive.
const queue = new Set();

function drawNext() {
  const [holder] = queue;
  queue.delete(holder);
  if (queue.size) setTimeout(drawNext, 10);
  if (holder.isConnected) holder.draw();
}

function enqueue(holder) {
  if (!queue.size) setTimeout(drawNext);
  queue.add(holder);
}

const viewportObserver = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && enqueue(entry.target)),
  { rootMargin: "200px" },
);

// An element that holds a plot. `make` returns [traces, layout]. A trace's `items` have an entry
// for each point, with the `trial` that a click opens and, optionally, `explain` for the tooltip.
// A plot of many points is not drawn until it is scrolled near the viewport.
function plot(kind, { height = 280, points }, make) {
  const holder = element("div", { className: `plot ${kind}` });
  holder.style.height = `${height}px`;
  let traces;
  const itemAt = ({ points: [point] }) => traces[point.curveNumber].items[point.pointNumber];

  holder.draw = () => {
    viewportObserver.unobserve(holder);
    const [made, layout] = make();
    const isFirst = !traces;
    traces = made.filter((trace) => trace.x.length);
    Plotly.react(
      holder,
      traces.map(({ items, ...trace }) => ({ hoverinfo: items ? "none" : "skip", ...trace })),
      {
        height,
        margin: { l: 50, r: 12, t: 36, b: 40 },
        font: {
          family: getComputedStyle(document.body).fontFamily,
          size: 12,
          color: colour("quiet"),
        },
        paper_bgcolor: colour("card"),
        plot_bgcolor: colour("card"),
        hovermode: "closest",
        legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "reversed" },
        ...layout,
      },
      {
        responsive: true,
        displaylogo: false,
        modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
      },
    );
    if (!isFirst) return;
    holder.on("plotly_hover", (hover) => {
      const item = itemAt(hover);
      showTooltip(item.explain?.(hover.points[0]) ?? trialSummary(item.trial), hover.event);
    });
    holder.on("plotly_unhover", hideTooltip);
    holder.on("plotly_click", (click) => itemAt(click).trial && showTrial(itemAt(click).trial));
  };
  holder.redraw = () => (points > MANY_POINTS ? viewportObserver.observe(holder) : enqueue(holder));
  holder.redraw();
  return holder;
}

// The order in which groups of trials are drawn, so that the kept trials end up on top.
const LAYERS = ["unstarted", "stopped", "error", "pruned", "paused", "running", "finished", "kept"];

function layers(trials) {
  const groups = grouped(trials, (trial) => (trial.rank ? "kept" : trial.status));
  return LAYERS.filter((name) => groups.has(name)).map((name) => [name, groups.get(name)]);
}

function dots(trials, x, y) {
  const placed = trials.filter((trial) => Number.isFinite(x(trial)) && Number.isFinite(y(trial)));
  const small = placed.length > 300;
  return layers(placed).map(([name, group]) => ({
    name,
    mode: "markers",
    x: group.map(x),
    y: group.map(y),
    items: group.map((trial) => ({ trial })),
    marker: {
      color: colour(name),
      size: name === "kept" ? 10 : small ? 4 : 7,
      opacity: name === "kept" ? 1 : 0.7,
    },
  }));
}

const scaleChoice = (onchange) => choose("Scale", ["linear", "log"], onchange);

function curvesCard(step, trials) {
  const shown = trials.filter((trial) => trial.curve);
  if (!shown.some((trial) => trial.curve[0].length > 1)) return null;
  const first = Math.max(0, step.curveMetrics.indexOf(step.metrics[0]));
  const metric = choose("Metric", step.curveMetrics, () => drawn.redraw(), first);
  const scale = scaleChoice(() => drawn.redraw());

  function lines(name, group, line, opacity) {
    const [curves, singles] = ["lines", "markers"].map((mode) => ({
      name,
      legendgroup: name,
      mode,
      x: [],
      y: [],
      items: [],
      line,
      opacity,
    }));
    for (const trial of group) {
      const explain = ({ x, y }) => trialSummary(trial, [[`at ${step.axis} ${x}`, y]]);
      const item = { trial, explain };
      const values = trial.curve[metric.selectedIndex + 1];
      const known = trial.curve[0]
        .map((epoch, i) => [epoch, values[i]])
        .filter(([, y]) => y !== null);
      const trace = known.length > 1 ? curves : singles;
      for (const [x, y] of known.length > 1 ? [...known, [null, null]] : known) {
        trace.x.push(x);
        trace.y.push(y);
        trace.items.push(item);
      }
    }
    return [
      curves,
      { ...singles, marker: { color: line.color, size: 5 }, showlegend: !curves.x.length },
    ];
  }
  const lastEpoch = most(shown.map((trial) => trial.curve[0].at(-1)));
  const drawn = plot("curves", { points: shown.length }, () => {
    const named = shown.filter((t) => t.rank || shown.length === 1).slice(0, NAMED_CURVES.length);
    const others = layers(shown.filter((trial) => !named.includes(trial)));
    const opacity = shown.length > 300 ? 0.3 : 0.6;
    const traces = [
      ...others.flatMap(([name, group]) =>
        lines(name, group, { color: colour(name), width: 1.2 }, opacity),
      ),
      ...named
        .map((t, i) => lines(`#${t.number}`, [t], { color: NAMED_CURVES[i], width: 2.2 }, 1))
        .reverse()
        .flat(),
    ];
    const yaxis = axis(step.curveMetrics[metric.selectedIndex], { type: scale.value });
    return [traces, { xaxis: axis(step.axis, lastEpoch < 8 ? { dtick: 1 } : {}), yaxis }];
  });
  const all = trials.filter((trial) => trial.curve || trial.epoch).length;
  const cut =
    shown.length < all && note(`The best ${shown.length} of ${all}. TensorBoard has them all.`);
  return card("Learning curves", [metric, scale], drawn, cut);
}

function progressCard(step) {
  if (step.type !== "search" || !step.trials.some((t) => Number.isFinite(t.scores[0]))) return null;
  const [metric, way] = step.objectives[0];
  const scale = scaleChoice(() => drawn.redraw());
  const drawn = plot("progress", { points: step.trials.length }, () => {
    const trials = step.trials.toSorted((a, b) => a.number - b.number);
    const line = { color: colour("kept"), width: 1.5, shape: "hv" };
    const best = { name: "best so far", mode: "lines", x: [], y: [], line };
    const better = way === "max" ? Math.max : Math.min;
    for (const { number, status, scores } of trials) {
      const counts =
        status === "finished" && step.objectives.every((_, i) => Number.isFinite(scores[i]));
      if (!counts && !best.y.length) continue;
      best.x.push(number);
      best.y.push(counts ? better(scores[0], best.y.at(-1) ?? scores[0]) : best.y.at(-1));
    }
    const traces = [
      best,
      ...dots(
        trials,
        (trial) => trial.number,
        (trial) => trial.scores[0],
      ),
    ];
    const xaxis = axis("trial", trials.length < 8 ? { dtick: 1 } : {});
    return [traces, { xaxis, yaxis: axis(metric, { type: scale.value }) }];
  });
  return card("Progress of the search", scale, drawn);
}

function parametersCard(step) {
  const scored = step.trials.filter((trial) => trial.scores.some(Number.isFinite));
  if (step.type !== "search" || !step.hps.length || !scored.length) return null;
  const redraw = () => plots.forEach((drawn) => drawn.redraw());
  const [metric, scale] = [choose("Metric", step.metrics, redraw), scaleChoice(redraw)];
  const plots = step.hps.map(({ name, log, choices }, i) =>
    plot("parameter", { height: 240, points: scored.length }, () => {
      const trials = scored.filter((trial) => trial.hps[i] !== null);
      let [x, xaxis] = [(trial) => trial.hps[i], axis(name, { type: log ? "log" : "linear" })];
      if (log && most(trials.map(x)) > 100 * least(trials.map(x))) xaxis.dtick = 1;
      if (choices) {
        const values = [...new Set([...choices, ...trials.map(x)])];
        const places = new Map(values.map((value, place) => [value, place]));
        const jitter = (trial) => (((trial.number * 0.618034 + 0.5) % 1) - 0.5) * 0.4;
        x = (trial) => places.get(trial.hps[i]) + jitter(trial);
        const ticks = { tickvals: [...places.values()], ticktext: values.map((v) => label(v, 24)) };
        xaxis = axis(name, { ...ticks, range: [-0.5, values.length - 0.5], showgrid: false });
      }
      const yaxis = axis(step.metrics[metric.selectedIndex], { type: scale.value });
      const traces = dots(trials, x, (trial) => trial.scores[metric.selectedIndex]);
      return [traces, { xaxis, yaxis, showlegend: i === 0 }];
    }),
  );
  return card(
    "Score against each parameter",
    [metric, scale],
    element("div", { className: "many" }, plots),
  );
}

function paretoCard(step) {
  if (!step.front.length) return null;
  const names = step.objectives.map(([metric, way]) => `${metric} (${way})`);
  const across = choose("Across", names, () => drawn.redraw(), 0);
  const up = choose("Up", names, () => drawn.redraw(), 1);
  const drawn = plot("pareto", { points: step.trials.length }, () => {
    const [x, y] = [across, up].map((select) => (trial) => trial.scores[select.selectedIndex]);
    const front = step.front.map((number) => step.byNumber.get(number)).sort((a, b) => x(a) - x(b));
    const shape = step.objectives[across.selectedIndex][1] === "min" ? "hv" : "vh";
    const outline = {
      name: "Pareto front",
      // With more than two objectives, the front's projection onto two axes is not a line.
      mode: names.length === 2 ? "lines+markers" : "markers",
      x: front.map(x),
      y: front.map(y),
      line: { color: colour("kept"), width: 1.5, shape },
      marker: { symbol: "circle-open", size: 14, color: colour("kept") },
    };
    const [xaxis, yaxis] = [across, up].map((select) => axis(names[select.selectedIndex]));
    return [[...dots(step.trials, x, y), outline], { xaxis, yaxis }];
  });
  return card("Pareto front", [quiet(count(step.front.length, "trial")), across, up], drawn);
}
