// Sortable tables. A column has a `name`, and a function `value` that gives a row's value for
// sorting. An optional function `show` gives what the cell displays instead.

const ROWS_AT_ONCE = 100;
const LONG_TEXT = 40;
const collator = new Intl.Collator("en", { numeric: true });

// Missing values and NaN come last in both directions. The infinities arrive as text.
function ordering(column, sign) {
  const sortable = (value) => (/^-?Infinity$/.test(value) ? Number(value) : value);
  const kind = (value) =>
    value == null ? 3 : value === "NaN" ? 2 : typeof value === "number" ? 0 : 1;
  return (one, other) => {
    const [a, b] = [sortable(column.value(one)), sortable(column.value(other))];
    return kind(a) - kind(b) || sign * (kind(a) ? collator.compare(a, b) : (a > b) - (a < b));
  };
}

function shownIn(column, row) {
  const value = column.value(row);
  return value != null && column.show ? column.show(row) : figure(value);
}

const searchable = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

// Rows are made as the reader scrolls to them, so that thousands cost no more than a hundred.
function table(allColumns, allRows, kind = "") {
  const columns = allColumns.filter((column) => allRows.some((row) => column.value(row) != null));
  const classes = columns.map((column) => {
    const isNumeric = allRows.some((row) => typeof column.value(row) === "number");
    return `${isNumeric && !column.left ? "number" : ""} ${column.className ?? ""}`;
  });
  const body = element("tbody");
  let [sorted, rows, wanted] = [allRows, allRows, () => true];

  function cell(row, column, i) {
    const value = column.value(row);
    // Long texts wrap, since they may differ only in their ends.
    const wraps = typeof value === "string" && value.length > LONG_TEXT;
    const className = `${classes[i]} ${wraps ? "long" : ""}`;
    return element("td", { className, title: value ?? "" }, shownIn(column, row));
  }
  function extend() {
    for (const row of rows.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      const cells = columns.map((column, i) => cell(row, column, i));
      body.append(element("tr", {}, cells));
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
  const holder = element("div", { className: `scroll ${kind}` }, element("table", {}, head, body));
  holder.onscroll = () =>
    holder.scrollHeight - holder.scrollTop < 2 * holder.clientHeight && extend();
  const texts = new Map();
  holder.search = (text) => {
    for (const row of texts.size ? [] : allRows) {
      texts.set(row, columns.map((column) => searchable(textOf(shownIn(column, row)))).join("\n"));
    }
    const sought = searchable(text);
    wanted = (row) => texts.get(row).includes(sought);
    return refill();
  };
  extend();
  return holder;
}
