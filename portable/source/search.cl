// Binary search in a sorted line, in which NaN is the largest value.

TENON_FUNCTION bool precedes(T a, T b) { return a < b || (a == a && b != b); }

// How many of the line's elements precede `value`, or with `right`, do not follow it.
TENON_FUNCTION i64 rank_in(Ref line, i64 step, i64 length, T value, i64 right) {
  i64 low = 0;
  while (low < length) {
    const i64 middle = low + (length - low) / 2;
    const T there = get(line, middle * step);
    if (right ? !precedes(value, there) : precedes(there, value)) {
      low = middle + 1;
    } else {
      length = middle;
    }
  }
  return low;
}
