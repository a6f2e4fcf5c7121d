// Numbers, times and a guest's text, as they are shown.

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

export const percent = (part, whole) => `${number(whole ? (100 * part) / whole : 0, 1)}%`;

export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const words = (name) => name.replaceAll("_", " ");

export const mib = (value) => (value >= 1024 ? `${number(value / 1024, 1)} GiB` : `${number(value)} MiB`);

export const bytes = (value) => mib(value / 2 ** 20);

export function duration(ms) {
  if (ms < 1000) return `${number(ms, ms < 10 ? 1 : 0)} ms`;
  if (ms < 120e3) return `${number(ms / 1e3, 1)} s`;
  if (ms < 7200e3) return `${number(ms / 60e3)} min`;
  return ms < 172800e3 ? `${number(ms / 3600e3)} h` : `${number(ms / 86400e3)} days`;
}

export function relative(time) {
  const ms = Date.parse(time) - Date.now();
  const whole = duration(Math.max(Math.round(Math.abs(ms) / 1000), 1) * 1000);
  return ms > 2000 ? `in ${whole}` : `${whole} ago`;
}

export const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

/** Spells out the characters that would hide text or turn it round. Lines and tabs stay. */
export const visible = (text) =>
  String(text).replace(/[^\P{C}\n\t]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

/** A command's output, without the colours and returns that were meant for a terminal. */
export const output = (text) => visible(text.replace(/\x1b\[[0-?]*[ -/]*[@-~]|\r(?=\n)/g, ""));
