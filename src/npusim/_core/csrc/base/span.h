// A range of addresses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace npusim {

constexpr size_t kMiB = 1 << 20;

struct Span {
  uintptr_t lo;
  uintptr_t hi;

  size_t size() const { return hi - lo; }
  bool overlaps(Span other) const { return lo < other.hi && other.lo < hi; }
};

inline Span span_at(const void* data, size_t bytes) {
  return {reinterpret_cast<uintptr_t>(data), reinterpret_cast<uintptr_t>(data) + bytes};
}

inline size_t round_up(size_t size, size_t step) {
  return (size + step - 1) / step * step;
}

// Sorts the spans and merges those that touch.
inline std::vector<Span> merge_spans(std::vector<Span> spans) {
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.lo < b.lo; });
  std::vector<Span> merged;
  for (const Span span : spans) {
    if (!merged.empty() && span.lo <= merged.back().hi) {
      merged.back().hi = std::max(merged.back().hi, span.hi);
    } else {
      merged.push_back(span);
    }
  }
  return merged;
}

} // namespace npusim
