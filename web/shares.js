// `shares` of sba_core/formula.py, so that the plot answers a slider without asking the server.
// A browser test holds the two together.

const sum = (values) => values.reduce((a, b) => a + b, 0);

export function shares(logits, rule, w, override) {
  if (rule === "independent") {
    return logits.map((logit, k) => w[k] * ((1 - override) / (1 + Math.exp(-logit)) + override));
  }
  if (!sum(w)) return w;
  const shifted = logits.map((logit, k) => logit + Math.log(w[k]));
  const powers = shifted.map((value) => Math.exp(value - Math.max(...shifted)));
  return powers.map((power, k) => ((1 - override) * power) / sum(powers) + (override * w[k]) / sum(w));
}
