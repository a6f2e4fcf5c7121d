// The page's address, loading data, and acting on it.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

/** The address of a view. All that it shows follows from that. */
export function href(route, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#${route}${search && `?${search}`}`;
}

export const go = (route, query) => location.assign(href(route, query));

/** Draws the component again at each such event of the window. */
export function useWindowEvent(name) {
  const [, setCount] = useState(0);
  useLayoutEffect(() => {
    const note = () => setCount((count) => count + 1);
    addEventListener(name, note);
    return () => removeEventListener(name, note);
  }, [name]);
}

export function useAddress() {
  useWindowEvent("hashchange");
  const [route, search] = location.hash.slice(1).split("?");
  const decoded = (part) => new URLSearchParams(`it=${part}`).get("it");
  const parts = route.split("/").filter(Boolean).map(decoded);
  return { parts, query: Object.fromEntries(new URLSearchParams(search)) };
}

/**
 * Gives `data`, `error` and `reload`. It loads anew when `inputs` change, and every so many `seconds` while the
 * tab is shown. After an error the last data stays.
 */
export function useLoad(load, inputs, seconds = 0) {
  const key = JSON.stringify(inputs);
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    const stop = new AbortController();
    let timer;
    async function run(isRepeat) {
      if (!(isRepeat && document.hidden)) {
        try {
          const data = await load(stop.signal);
          if (!stop.signal.aborted) setState({ key, data });
        } catch (error) {
          if (!stop.signal.aborted) setState((last) => ({ key, error, data: last.key === key ? last.data : undefined }));
        }
      }
      if (seconds && !stop.signal.aborted) timer = setTimeout(run, 1000 * seconds, true);
    }
    run(false);
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [key, round, seconds]);
  const reload = () => {
    if (!seconds) setState({});
    setRound((count) => count + 1);
  };
  return { ...(state.key === key ? state : {}), reload };
}

/** Tells the user how an action went, in the page's one place for that. */
export const announce = (text, failed = false) =>
  dispatchEvent(new CustomEvent("announce", { detail: { text, failed } }));

/** Gives `busy`, and `act`, which takes work that returns what to announce. One runs at a time. */
export function useAction(afterwards) {
  const [busy, setBusy] = useState(false);
  const running = useRef(false);
  async function act(work) {
    if (running.current) return;
    setBusy((running.current = true));
    try {
      announce(await work());
    } catch (error) {
      announce(error.message, true);
    }
    setBusy((running.current = false));
    afterwards();
  }
  return { busy, act };
}

/** Which of the rows on show are ticked. One that has gone no longer counts. */
export function useSelection(ids) {
  const [ticked, setTicked] = useState(new Set());
  const chosen = ids.filter((id) => ticked.has(id));
  return {
    chosen,
    all: ids.length > 0 && chosen.length === ids.length,
    has: (id) => ticked.has(id),
    toggle: (id) => setTicked(new Set(ticked.has(id) ? chosen.filter((it) => it !== id) : [...chosen, id])),
    toggleAll: () => setTicked(new Set(chosen.length === ids.length ? [] : ids)),
  };
}
