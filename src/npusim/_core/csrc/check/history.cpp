#include "check/history.h"

#include <array>
#include <numeric>

namespace npusim {

namespace {

// In units of one offset, which takes 8 bytes.
constexpr size_t kMostUnsorted = 1 << 18;
constexpr size_t kSelectionWeight = 256;

constexpr size_t kMostWaiting = 2048;
constexpr int kHintBits = 13;
// For the hash of a span, where it may be in its list of waiting accesses.
std::array<uint16_t, 1 << kHintBits> hints;
uint64_t last_access = 0;

// Searches runs that each repeat along `dims`. All strides are multiples of one period, so only a
// run at the same place within that period can meet the region. The search jumps over the others.
const Step* find_among(
    SpanMap<Step>& runs,
    const Region::Dims& dims,
    size_t reach,
    const Region& region,
    uint64_t tick) {
  const Span range{region.lo - std::min(region.lo, reach), region.hi};
  const auto conflicts = [&](Span run, const Step& step) {
    return step.tick > tick && region.overlaps(Region(run, dims));
  };
  size_t period = 0;
  for (const auto* some : {&dims, &region.dims}) {
    for (const Region::Dim& dim : *some) {
      period = std::gcd(period, dim.stride);
    }
  }
  if (period <= 2 * region.run) {
    return runs.find(range, conflicts);
  }
  for (uintptr_t at = runs.next_used(range.lo); at < range.hi;) {
    const size_t phase = (at % period + period - region.lo % period) % period;
    const uintptr_t start = at - phase + (phase < region.run ? 0 : period);
    if (const Step* found = runs.find({std::max(start, at), start + region.run}, conflicts)) {
      return found;
    }
    at = runs.next_used(start + region.run);
  }
  return nullptr;
}

} // namespace

void Accesses::add_dense(Span span, const Step& step) {
  const uint64_t key = span.lo + (span.size() << 24) + reinterpret_cast<uintptr_t>(this);
  uint16_t& hint = hints[key * 0x9E3779B97F4A7C15 >> (64 - kHintBits)];
  if (hint >= waiting_.size() || waiting_[hint].span.lo != span.lo ||
      waiting_[hint].span.hi != span.hi) {
    if (waiting_.size() == kMostWaiting) {
      dense();
    }
    hint = waiting_.size();
    waiting_.push_back({span, step, ++last_access});
  } else {
    waiting_[hint] = {span, step, ++last_access};
  }
}

SpanMap<Step>& Accesses::dense() {
  std::sort(waiting_.begin(), waiting_.end(), [](const Waiting& a, const Waiting& b) {
    return a.number < b.number;
  });
  for (const Waiting& access : waiting_) {
    dense_.assign(access.span, access.step);
  }
  waiting_.clear();
  return dense_;
}

void Accesses::add(const Region& region, const Step& step) {
  if (region.dense()) {
    add_dense(region.span(), step);
    if (!strided_.entries().empty()) {
      erase_strided(UINT64_MAX, region.span());
    }
    return;
  }
  const size_t extent = region.hi - region.lo;
  const uintptr_t row = region.lo - region.lo % region.dims.back().stride;
  Columns& columns = strided_.at({row, row + 2 * extent}, region.dims);
  columns.reach = extent - region.run;
  columns.first_runs.assign({region.lo, region.lo + region.run}, step);
}

const Step* Accesses::find_after(uint64_t tick, const Region& region) {
  const Step* found = find_among(dense(), {}, 0, region, tick);
  if (!found) {
    strided_.visit_near(region.span(), [&](const Region::Dims& dims, Columns& columns) {
      found = find_among(columns.first_runs, dims, columns.reach, region, tick);
      return found ? Next::Stop : Next::Keep;
    });
  }
  return found;
}

void Accesses::erase_until(uint64_t tick, Span span) {
  dense().erase_if(span, [&](const Step& step) { return step.tick <= tick; });
  erase_strided(tick, span);
}

// Only what lies wholly within the span.
void Accesses::erase_strided(uint64_t tick, Span span) {
  const auto erase = [&](const Region::Dims&, Columns& columns) {
    if (columns.reach < span.size()) {
      columns.first_runs.erase_if(
          {span.lo, span.hi - columns.reach}, [&](const Step& step) { return step.tick <= tick; });
    }
    return columns.first_runs.empty() ? Next::Erase : Next::Keep;
  };
  strided_.visit_near(span, erase, 2 * std::min(span.size(), SIZE_MAX / 2));
}

size_t Accesses::size() {
  size_t size = dense().size();
  for (const auto& [key, columns] : strided_.entries()) {
    size += columns.first_runs.size();
  }
  return size;
}

void History::add(const Touch& touch, const Step& step) {
  if (!touch.selection) {
    return whole_.add(touch.region, step);
  }
  unsorted_.emplace_back(touch.selection, step);
  unsorted_weight_ += touch.selection->size() + kSelectionWeight;
  if (unsorted_weight_ > kMostUnsorted) {
    sort_selections();
  }
}

const Step* History::find_after(uint64_t tick, const Touch& touch) {
  sort_selections();
  if (!touch.selection) {
    return find_after(tick, touch.region);
  }
  const Step* found = nullptr;
  touch.selection->for_each_region(
      [&](const Region& region) { found = found ? found : find_after(tick, region); });
  return found;
}

const Step* History::find_after(uint64_t tick, const Region& region) {
  const Step* found = whole_.find_after(tick, region);
  return found ? found : selected_.find_after(tick, region);
}

void History::erase_until(uint64_t tick, Span span) {
  sort_selections();
  whole_.erase_until(tick, span);
  selected_.erase_until(tick, span);
}

void History::sort_selections() {
  for (const auto& entry : unsorted_) {
    entry.first->for_each_region(
        [&](const Region& region) { selected_.add(region, entry.second); });
  }
  unsorted_.clear();
  unsorted_weight_ = 0;
}

} // namespace npusim
