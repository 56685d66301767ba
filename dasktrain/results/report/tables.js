// Sortable tables. A column has a `name`, and a function `value` that gives a row's value for
// sorting and filtering. An optional function `show` gives what the cell displays instead.

const ROWS_AT_ONCE = 100;
const collator = new Intl.Collator("en", { numeric: true });

// Missing values and NaN come last in both directions.
function ordering(column, sign) {
  const kind = (value) =>
    value == null ? 3 : value === "NaN" ? 2 : typeof value === "number" ? 0 : 1;
  return (one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    return kind(a) - kind(b) || sign * (kind(a) ? collator.compare(a, b) : a - b);
  };
}

// Rows are made as the reader scrolls to them, so that thousands cost no more than a hundred.
function table(allColumns, allRows) {
  const columns = allColumns.filter((column) => allRows.some((row) => column.value(row) != null));
  const classes = columns.map((column) => {
    const isNumeric = allRows.some((row) => typeof column.value(row) === "number");
    return `${isNumeric && !column.left ? "number" : ""} ${column.className ?? ""}`;
  });
  const body = element("tbody");
  let [sorted, rows, wanted] = [allRows, allRows, () => true];

  function cell(row, column, i) {
    const value = column.value(row);
    const shown = value != null && column.show ? column.show(row) : figure(value);
    return element("td", { className: classes[i], title: value ?? "" }, shown);
  }
  function extend() {
    for (const row of rows.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      body.append(
        element(
          "tr",
          {},
          columns.map((column, i) => cell(row, column, i)),
        ),
      );
    }
  }
  function refill() {
    rows = sorted.filter(wanted);
    body.replaceChildren();
    holder.scrollTop = 0;
    extend();
    return rows.length;
  }
  const headings = columns.map((column, i) => {
    function onclick() {
      const before = heading.getAttribute("aria-sort");
      const descending = before ? before === "ascending" : column.descending;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
      sorted = allRows.toSorted(ordering(column, descending ? -1 : 1));
      refill();
    }
    const properties = { className: classes[i], title: column.name, onclick };
    const heading = element("th", properties, element("button", {}, column.name));
    return heading;
  });
  const head = element("thead", {}, element("tr", {}, headings));
  const holder = element("div", { className: "scroll" }, element("table", {}, head, body));
  holder.onscroll = () =>
    holder.scrollHeight - holder.scrollTop < 2 * holder.clientHeight && extend();
  holder.search = (text) => {
    const has = (row, column) =>
      String(column.value(row) ?? "")
        .toLowerCase()
        .includes(text);
    wanted = (row) => columns.some((column) => has(row, column));
    return refill();
  };
  extend();
  return holder;
}

function metricColumns(step) {
  return step.metrics.map((name, i) => ({
    name,
    value: (trial) => trial.scores[i],
    descending: step.objectives[i]?.[1] === "max",
    className: step.objectives[i] && "objective",
  }));
}

const hpColumns = (step) =>
  step.hps.map(({ name }, i) => ({ name, value: (trial) => trial.hps[i] }));
const trialColumn = { name: "trial", value: (trial) => trial.number, show: trialLink, left: true };
const unitColumn = { name: "unit", value: (trial) => trial.unit };
const parentColumn = {
  name: "parent",
  value: parentName,
  show: (trial) => (trial.from ? trialLink(trial.from, parentName(trial)) : parentName(trial)),
};

function trialsCard(step) {
  const repeated = step.trials.some((trial) => trial.repeat);
  const listed = table(
    [
      trialColumn,
      { name: "kept", value: (trial) => trial.rank, left: true },
      { name: "status", value: (trial) => trial.status, show: (trial) => statusMark(trial.status) },
      unitColumn,
      ...metricColumns(step),
      ...hpColumns(step),
      parentColumn,
      { name: "repeat", value: (trial) => (repeated ? trial.repeat : null) },
      { name: `${step.axis}s`, value: (trial) => trial.epoch || null },
      {
        name: "time",
        value: (t) => (t.attempts.length ? secondsOf(t) : null),
        show: (t) => duration(secondsOf(t)),
      },
      {
        name: "attempts",
        value: (trial) => (trial.attempts.length > 1 ? trial.attempts.length : null),
      },
      { name: "message", value: (trial) => trial.cause },
    ],
    step.trials,
  );
  listed.classList.add("trials");
  const tally = quiet(count(step.trials.length, "trial"));
  const search = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  search.oninput = () => {
    tally.textContent = count(listed.search(search.value.toLowerCase()), "trial");
  };
  return card("Trials", [tally, search], listed);
}

function meanAndDeviation(trials, metric) {
  const finished = trials.filter((trial) => trial.status === "finished");
  const values = finished.map((trial) => trial.scores[metric]).filter(Number.isFinite);
  const mean = values.length ? sum(values) / values.length : null;
  const squares = sum(values.map((value) => (value - mean) ** 2));
  const deviation = values.length > 1 ? Math.sqrt(squares / (values.length - 1)) : null;
  return { mean, deviation, count: values.length };
}

function repeatsCard(step) {
  const repeated = step.trials.filter((trial) => trial.group !== null);
  const groups = [...grouped(repeated, (trial) => trial.group).values()];
  if (!groups.some((trials) => trials.length > 1)) return null;
  const ofFirst = (column) => ({
    ...column,
    value: ([first]) => column.value(first),
    show: column.show && (([first]) => column.show(first)),
  });
  const metrics = metricColumns(step).map((column, i) => ({
    ...column,
    value: (trials) => meanAndDeviation(trials, i).mean,
    show(trials) {
      const { mean, deviation, count } = meanAndDeviation(trials, i);
      const fewer = count < trials.length ? ` (${count} of ${trials.length})` : "";
      const plusOrMinus = deviation === null ? "" : ` ± ${Number(deviation.toPrecision(2))}`;
      return [figure(mean), quiet(plusOrMinus + fewer)];
    },
  }));
  if (step.objectives.length) groups.sort(ordering(metrics[0], metrics[0].descending ? -1 : 1));
  const members = {
    name: "trials",
    value: (trials) =>
      trials
        .map((t) => t.number)
        .sort((a, b) => a - b)
        .map((n) => `#${n}`)
        .join(" "),
  };
  const shared = [unitColumn, ...(step.parentSteps.length > 1 ? [parentColumn] : [])].map(ofFirst);
  const columns = [members, ...shared, ...metrics, ...hpColumns(step).map(ofFirst)];
  const listed = table(columns, groups);
  listed.classList.add("repeats");
  return card("Repeats", quiet("mean ± sample standard deviation"), listed);
}
