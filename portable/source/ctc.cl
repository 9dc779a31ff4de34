// The steps of ops/portable/ctc.cc. A sequence has `times` steps and `states` states, and its row
// of `paths` for one step has room for `width`.

#if defined(WALK)
// A path stays in its state, moves to the next, or skips the blank between two labels that differ.
BODY {
  if (t >= times || s >= states) {
    put(paths, 0, LOWEST);
    return;
  }
  const i64 label = get_long(labels, 0), behind = direction > 0 ? s : states - 1 - s;
  T total = behind < 2 ? 0 : LOWEST;
  if (t != (direction > 0 ? 0 : times - 1)) {
    const i64 before = -direction * width;
    total = get(paths, before);
    if (behind > 0) total = log_add_exp(total, get(paths, before - direction));
    if (behind > 1 && get_long(labels, -2 * direction) != label) {
      total = log_add_exp(total, get(paths, before - 2 * direction));
    }
  }
  put(paths, 0, total + get(scores, label * stride));
}
#endif

#if defined(LOSS)
// A path ends at the last label, or at the blank after it.
BODY {
  if (times == 0) {
    put(out, 0, states == 1 ? 0 : INF);
    return;
  }
  const i64 last = (times - 1) * width + states - 1;
  put(out, 0, -log_add_exp(get(paths, last), states > 1 ? get(paths, last - 1) : LOWEST));
}
#endif
