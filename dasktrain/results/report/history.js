// The cards that span all steps: the lineage of trials, the timeline of attempts, and failures.

const LINEAGE_ROWS = 40;
const SHOWN_FAILURES = 50;
const STEP_LABELS = 200;

function lineageCard() {
  const trials = run.steps.flatMap((step) => step.trials);
  const leaves = run.steps
    .toReversed()
    .flatMap((s) => s.trials.filter((t) => t.from && !t.children.length));
  if (!leaves.length) return null;
  const shown = new Set();
  for (let trial of leaves.slice(0, LINEAGE_ROWS)) {
    for (; trial; trial = trial.from) shown.add(trial);
  }
  const heights = new Map();
  let rows = 0;
  function place(trial) {
    const below = trial.children.filter((child) => shown.has(child)).map(place);
    heights.set(trial, below.length ? sum(below) / below.length : rows++);
    return heights.get(trial);
  }
  trials.filter((trial) => shown.has(trial) && !trial.from).forEach(place);
  const steps = run.steps.filter((step) => step.trials.some((trial) => shown.has(trial)));
  const [x, y] = [(trial) => steps.indexOf(trial.step), (trial) => heights.get(trial)];

  const drawn = plot("lineage", { height: 70 + 34 * rows, points: shown.size }, () => {
    const children = [...shown].filter((trial) => trial.from);
    const links = {
      mode: "lines",
      x: children.flatMap((trial) => [x(trial.from), x(trial) - 0.4, x(trial), null]),
      y: children.flatMap((trial) => [y(trial.from), y(trial), y(trial), null]),
      line: { color: colour("pruned"), width: 1 },
    };
    const caption = ({ trial }) => {
      const score = trial.step.objectives.length ? figure(trial.scores[0]) : "";
      return label(`#${trial.number}  ${score}  ${trial.unit ?? ""}`.trim());
    };
    const nodes = dots([...shown], x, y).map((trace) => ({
      ...trace,
      mode: "markers+text",
      text: trace.items.map(caption),
      textposition: "top center",
      textfont: { color: colour("text") },
    }));
    const heading = ({ name, objectives: [first] }) =>
      `<b>${label(name)}</b>${first ? `<br>${label(first[0])}` : ""}`;
    const ticks = { tickvals: steps.map((_, i) => i), ticktext: steps.map(heading), side: "top" };
    const xaxis = axis("", { ...ticks, range: [-0.3, steps.length - 0.7], showgrid: false });
    const yaxis = { visible: false, range: [rows - 0.6, -0.9] };
    return [
      [links, ...nodes],
      { xaxis, yaxis, showlegend: false, margin: { l: 8, r: 8, t: 40, b: 8 } },
    ];
  });
  const cut = `The best ${LINEAGE_ROWS} of ${leaves.length} lines. The tables give every trial's parent.`;
  return card("Which trial came from which", null, drawn, leaves.length > LINEAGE_ROWS && note(cut));
}

function timelineCard() {
  const rows = run.timeline;
  const bars = rows.flatMap((row) => row.bars);
  if (!bars.length) return null;
  const [start, end] = [least(bars.map((bar) => bar.start)), most(bars.map((bar) => bar.end))];
  const [unit, seconds] =
    end > 7200 ? ["hours", 3600] : end > 300 ? ["minutes", 60] : ["seconds", 1];
  const busy = (some) => sum(some.map((bar) => bar.end - bar.start)) / (end - start || 1);
  const percent = (share) => `${Math.round(100 * share)}%`;
  const places = new Map(rows.map((row, place) => [row, place]));
  const item = (bar) => ({
    trial: bar.trial,
    explain: () => [
      element("h3", {}, nameOf(bar)),
      facts([
        ["attempt", bar.why ? `${bar.outcome}: ${bar.why}` : bar.outcome],
        ["began", clock(run.start + bar.start)],
        ["took", duration(bar.end - bar.start)],
        ["on", bar.row.place],
      ]),
    ],
  });
  const lost = bars.filter((bar) => bar.outcome === "lost");
  const height = 100 + rows.length * (rows.length > 24 ? 26 : 36);
  const drawn = plot("timeline", { height, points: bars.length }, () => {
    const edge = { color: colour("card"), width: bars.length / rows.length > 150 ? 0 : 1 };
    const traces = [...grouped(bars, (bar) => bar.outcome)].map(([name, group]) => ({
      name,
      type: "bar",
      orientation: "h",
      base: group.map((bar) => bar.start / seconds),
      x: group.map((bar) => (bar.end - bar.start) / seconds),
      y: group.map((bar) => places.get(bar.row)),
      width: 0.55,
      offset: -0.15,
      items: group.map(item),
      marker: { color: colour(name.replace(" ", "-")), line: edge },
    }));
    const crosses = {
      mode: "markers",
      showlegend: false,
      x: lost.map((bar) => bar.end / seconds),
      y: lost.map((bar) => places.get(bar.row) + 0.125),
      items: lost.map(item),
      marker: { symbol: "x", size: 9, color: colour("text") },
    };
    // Steps share the rows, so a step's name is shown wherever a row changes to that step.
    const takeovers = rows.flatMap((row) =>
      row.bars.filter((bar, i) => bar.step !== row.bars[i - 1]?.step),
    );
    const annotations = takeovers.slice(0, STEP_LABELS).map((bar) => ({
      text: label(bar.step.name, 24),
      x: bar.start / seconds,
      y: places.get(bar.row) - 0.15,
      xanchor: "left",
      yanchor: "bottom",
      borderpad: 0,
      bgcolor: colour("card"),
      font: { size: 10 },
      showarrow: false,
    }));
    const ticktext = rows.map(
      (row) => `${label(row.place)}, slot ${row.slot + 1} (${percent(busy(row.bars))} busy)`,
    );
    const yaxis = axis("", {
      tickvals: [...places.values()],
      ticktext,
      range: [rows.length - 0.5, -0.7],
      showgrid: false,
    });
    const xaxis = axis(`${unit} since the run began`);
    return [
      [...traces, crosses],
      { xaxis, yaxis, annotations, barmode: "overlay", showlegend: true },
    ];
  });
  const idle = `${percent(1 - busy(bars) / rows.length)} idle`;
  return card(
    "Attempts on each slot",
    quiet(lost.length ? `${idle}; ✕ marks a lost attempt` : idle),
    drawn,
  );
}

// Trials that failed with the same cause are listed together, under the traceback of the first.
function failureCards() {
  const failed = run.steps.flatMap((step) =>
    step.trials.filter((trial) => trial.status === "error").sort((a, b) => a.number - b.number),
  );
  const causes = [...grouped(failed, (trial) => trial.cause ?? "")];
  const listed = causes.slice(0, SHOWN_FAILURES).map(([cause, trials], i) => {
    const summary = element(
      "summary",
      {},
      element("code", {}, cause),
      " ",
      quiet(count(trials.length, "trial")),
    );
    return element(
      "details",
      { open: i < 3 },
      summary,
      trialLinks(trials),
      element("pre", {}, trials[0].message),
    );
  });
  const more = causes.length - listed.length;
  const lost = run.timeline.flatMap((row) => row.bars.filter((bar) => bar.why && bar.trial));
  const lostColumns = [
    { name: "trial", value: nameOf, show: (bar) => trialLink(bar.trial, nameOf(bar)) },
    {
      name: "lost at",
      value: (bar) => bar.end,
      show: (bar) => clock(run.start + bar.end),
      left: true,
    },
    { name: "on", value: (bar) => bar.row.place },
    { name: "why", value: (bar) => bar.why },
  ];
  const cut =
    more > 0 && note(`And ${count(more, "other cause")}: filter a table of trials by "error".`);
  return [
    failed.length > 0 && card(count(failed.length, "failed trial"), null, listed, cut),
    lost.length > 0 &&
      card(
        count(lost.length, "lost attempt"),
        null,
        table(
          lostColumns,
          lost.sort((a, b) => a.end - b.end),
        ),
      ),
  ];
}
