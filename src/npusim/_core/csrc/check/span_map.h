// Disjoint address ranges, each with a value.
#pragma once

#include <map>

#include "base/span.h"

namespace npusim {

template <class Value>
class SpanMap {
 public:
  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }

  void assign(Span span, const Value& value) {
    auto place = first_after(span.lo);
    if (place != entries_.end() && place->first == span.lo && place->second.hi == span.hi) {
      place->second.value = value;
    } else {
      const auto next = cut(place, span, [](const Value&) { return true; });
      entries_.emplace_hint(next, span.lo, Entry{span.hi, value});
    }
  }

  template <class Predicate>
  void erase_if(Span span, Predicate doomed) {
    cut(first_after(span.lo), span, doomed);
  }

  void erase(Span span) {
    erase_if(span, [](const Value&) { return true; });
  }

  // The first address from this one on that has a value, or the highest address.
  uintptr_t next_used(uintptr_t address) {
    const auto next = first_after(address);
    return next == entries_.end() ? UINTPTR_MAX : std::max(address, next->first);
  }

  // The first value in the span for which `accept(part, value)` holds; `part` lies within `span`.
  template <class Predicate>
  const Value* find(Span span, Predicate accept) {
    for (auto it = first_after(span.lo); it != entries_.end() && it->first < span.hi; ++it) {
      const Span part{std::max(span.lo, it->first), std::min(span.hi, it->second.hi)};
      if (accept(part, it->second.value)) {
        return &it->second.value;
      }
    }
    return nullptr;
  }

 private:
  struct Entry {
    uintptr_t hi;
    Value value;
  };
  using Iterator = typename std::map<uintptr_t, Entry>::iterator;

  // The first entry that ends after the address.
  Iterator first_after(uintptr_t address) {
    const auto next = entries_.upper_bound(address);
    const bool inside = next != entries_.begin() && std::prev(next)->second.hi > address;
    return inside ? std::prev(next) : next;
  }

  template <class Predicate>
  Iterator cut(Iterator it, Span span, Predicate doomed) {
    while (it != entries_.end() && it->first < span.hi) {
      if (!doomed(it->second.value)) {
        ++it;
        continue;
      }
      if (it->second.hi > span.hi) {
        entries_.emplace_hint(std::next(it), span.hi, it->second);
      }
      if (it->first < span.lo) {
        (it++)->second.hi = span.lo;
      } else {
        it = entries_.erase(it);
      }
    }
    return it;
  }

  std::map<uintptr_t, Entry> entries_;
};

} // namespace npusim
