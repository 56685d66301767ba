// What the reader has chosen: filters, ticks, zooms and so on. It outlasts an update and a reload.

const view = {
  storageKey: `dasktrain ${location.pathname} ${new URLSearchParams(location.search).get("name")}`,
  values: new Map(),
  version: 0, // goes up with each choice that plots depend on

  get(key, otherwise) {
    return this.values.get(key) ?? otherwise;
  },
  // For what the page already shows, such as a scroll position.
  note(key, value) {
    this.values.set(key, value);
    try {
      sessionStorage.setItem(this.storageKey, JSON.stringify([...this.values]));
    } catch {} // a browser may forbid storage, and then only a reload forgets
  },
  set(key, value, { affectsPlots = true } = {}) {
    this.note(key, value);
    this.version += affectsPlots;
    render();
  },
};

try {
  view.values = new Map(JSON.parse(sessionStorage.getItem(view.storageKey)));
} catch {}
