// The timeline: a row for each slot, and a bar for each attempt.

const STEP_LABELS = 200;
const LETTER_PIXELS = 6;
const BAR_MIDDLE = 0.125; // bars lie low in their rows, to leave room for the steps' names

const stepNames = () =>
  distinctLabels(
    run.steps.map((step) => step.name),
    24,
  );

// Rows of bars that do not overlap. An attempt over several nodes has a bar on each. A slot lasts no
// longer than its step, so slots that followed one another on the same devices share a row.
function timelineRows() {
  const bars = run.bars
    .flatMap((bar) => bar.slots.map(([host, devices, slot]) => ({ ...bar, host, devices, slot })))
    .sort((a, b) => a.start - b.start || a.end - b.end);
  const places = [...grouped(bars, (bar) => `${bar.host}\n${bar.devices}`).values()];
  places.sort(
    ([a], [b]) => collator.compare(a.host, b.host) || collator.compare(a.devices, b.devices),
  );
  return places.flatMap((here) => {
    const [{ host, devices }, rows] = [here[0], []];
    for (const slot of grouped(here, (bar) => bar.slot).values()) {
      const free = rows.find((row) => row.bars.at(-1).end <= slot[0].start);
      const row = free ?? { host, devices, slot: rows.length, bars: [] };
      if (!free) rows.push(row);
      slot.forEach((bar) => row.bars.push(Object.assign(bar, { row })));
    }
    return rows;
  });
}

function attemptItem(bar) {
  const outcome = outcomeWord(bar.outcome);
  const explain = () => [
    element("h3", {}, attemptName(bar)),
    facts([
      ["attempt", bar.message ? `${outcome}: ${bar.message.cause}` : outcome],
      ["began", clock(run.start + bar.start)],
      ["took", duration(bar.end - bar.start)],
      ["on", bar.place],
    ]),
  ];
  return { trial: bar.trial, explain };
}

// In a narrow window a label takes two short lines, which leaves the width to the bars.
function rowLabels(rows, span) {
  const isNarrow = narrowWindow.matches;
  const hosts = [...new Set(rows.map((row) => row.host))];
  const bare = hosts.map((host) => (/^\d/.test(host) ? host : host.split(".")[0]));
  const needsDomain = new Set(bare).size < hosts.length;
  const hostLabels = distinctLabels(needsDomain ? hosts : bare, isNarrow ? 11 : 32);
  const places = grouped(rows, (row) => placeName(row.host, row.devices));
  return rows.map((row) => {
    const host = hostLabels[hosts.indexOf(row.host)];
    const gpu = row.devices && `GPU ${label(row.devices, isNarrow ? 9 : 16)}`;
    const slot = places.get(placeName(row.host, row.devices)).length > 1 && `slot ${row.slot + 1}`;
    const within = [gpu, slot].filter(Boolean);
    if (isNarrow) return `${host}<br>${within.join(", ")}`;
    return `${[host, ...within].join(", ")} (${percent(busySeconds(row.bars) / span)} busy)`;
  });
}

// Steps share the rows, so a step's name stands wherever a row changes to that step, unless it
// would cover the name before it. `letterSeconds` is the time that one letter's width stands for.
function stepLabels(rows, end, letterSeconds) {
  const names = stepNames();
  return rows.flatMap((row, place) => {
    let freeFrom = -Infinity;
    return row.bars.flatMap((bar, i) => {
      if (bar.step === row.bars[i - 1]?.step) return [];
      const width = (Math.min(bar.step.name.length, 24) + 1) * letterSeconds;
      const start = Math.min(bar.start, end - width + letterSeconds);
      if (start < freeFrom) return [];
      freeFrom = start + width;
      return [{ text: names[run.steps.indexOf(bar.step)], start, place }];
    });
  });
}

// The bars that are drawn alike, as [name, colour, bars].
function barGroups(bars, colouredBy) {
  if (colouredBy === "by step") {
    return stepNames().map((name, i) => [
      name,
      DISTINCT_COLOURS[i % DISTINCT_COLOURS.length],
      bars.filter((bar) => bar.step === run.steps[i]),
    ]);
  }
  return [...grouped(bars, (bar) => bar.outcome)].map(([outcome, group]) => [
    outcomeWord(outcome),
    colour(outcome.replace(" ", "-")),
    group,
  ]);
}

function timelineCard() {
  const rows = timelineRows();
  const bars = rows.flatMap((row) => row.bars);
  if (!bars.length) return null;
  const [start, end] = [least(bars.map((bar) => bar.start)), most(bars.map((bar) => bar.end))];
  const span = end - start || 1;
  const [unit, seconds] =
    end > 7200 ? ["hours", 3600] : end > 300 ? ["minutes", 60] : ["seconds", 1];
  const places = new Map(rows.map((row, place) => [row, place]));
  const lost = bars.filter((bar) => bar.outcome === "lost");
  const ways = ["by outcome", ...(run.steps.length > 1 ? ["by step"] : [])];
  const colouring = choose("Colour", ways);

  const drawn = plot("timeline", { height: 110 + 36 * rows.length, points: bars.length }, () => {
    const pixels = Math.max(100, drawn.clientWidth - (narrowWindow.matches ? 100 : 240));
    // The lines between bars would hide bars that are only a few pixels wide.
    const edge = { color: colour("card"), width: bars.length / rows.length > pixels / 6 ? 0 : 1 };
    const traces = barGroups(bars, colouring.value).map(([name, color, group]) => ({
      name,
      type: "bar",
      orientation: "h",
      base: group.map((bar) => bar.start / seconds),
      x: group.map((bar) => (bar.end - bar.start) / seconds),
      y: group.map((bar) => places.get(bar.row)),
      width: 0.55,
      offset: -0.15,
      items: group.map(attemptItem),
      marker: {
        color,
        line: edge,
        pattern: {
          shape: group.map((bar) => (bar.nodes > 1 ? "/" : "")),
          fillmode: "overlay",
          fgcolor: colour("card"),
        },
      },
    }));
    const crosses = {
      mode: "markers",
      showlegend: false,
      cliponaxis: false,
      x: lost.map((bar) => bar.end / seconds),
      y: lost.map((bar) => places.get(bar.row) + BAR_MIDDLE),
      items: lost.map(attemptItem),
      marker: { symbol: "x", size: 9, color: colour("text") },
    };
    const labels = stepLabels(rows, start + span, (LETTER_PIXELS * span) / pixels);
    const annotations = labels.slice(0, STEP_LABELS).map(({ text, start: from, place }) => ({
      text,
      x: Math.max(start, from) / seconds,
      y: place - 0.15,
      xanchor: "left",
      yanchor: "bottom",
      borderpad: 0,
      font: { size: 10 },
      showarrow: false,
    }));
    const yaxis = axis("", {
      tickvals: rows.map((_, place) => place + BAR_MIDDLE),
      ticktext: rowLabels(rows, span),
      tickfont: { size: narrowWindow.matches ? 10 : 12 },
      ticks: "outside",
      tickcolor: colour("card"),
      range: [rows.length - 0.5, -0.7],
      showgrid: false,
    });
    const xaxis = axis(`${unit} since the run began`, {
      range: [(start - span / 200) / seconds, (start + span * 1.005) / seconds],
      nticks: narrowWindow.matches ? 5 : 10,
    });
    const layout = { xaxis, yaxis, annotations, barmode: "overlay", showlegend: true };
    return [[...traces, crosses], { ...layout, margin: { l: 20, r: 4, t: 36, b: 40 } }];
  });
  const key = [
    `${percent(1 - busySeconds(bars) / span / rows.length)} idle`,
    lost.length && "✕ marks a lost attempt",
    bars.some((bar) => bar.nodes > 1) && "a hatched bar is one node of several",
  ];
  return card("Attempts on each slot", [quiet(key.filter(Boolean).join("; ")), colouring], drawn);
}
