// One stream's reads, or its writes. A later access replaces an earlier one on the same bytes,
// since whatever races with the earlier races with the later too. That bounds the history by the
// memory in use, whatever the number of operators. It needs the lock.
#pragma once

#include "check/finding.h"
#include "check/near_map.h"
#include "check/span_map.h"

namespace npusim {

// The latest step on each byte.
class Accesses {
 public:
  void add(const Region& region, const Step& step);
  // An access to the region that came after the tick, if there is one.
  const Step* find_after(uint64_t tick, const Region& region);
  void erase_until(uint64_t tick, Span span);
  size_t size();

 private:
  // Strided regions that start in one row and repeat in one way, such as the columns of a matrix.
  // Only the first run of each is stored.
  struct Columns {
    size_t reach; // From the start of the first run to the start of the last.
    SpanMap<Step> first_runs;
  };

  struct Waiting {
    Span span;
    Step step;
    uint64_t number; // Rises with each access.
  };

  void add_dense(Span span, const Step& step);
  SpanMap<Step>& dense();
  void erase_strided(uint64_t tick, Span span);

  // Programs use the same spans again and again, and most never ask about them. So dense accesses
  // wait in a list, in which a span's next access takes its place, until the map is needed.
  std::vector<Waiting> waiting_;
  SpanMap<Step> dense_;
  NearMap<Region::Dims, Columns> strided_;
};

class History {
 public:
  void add(const Touch& touch, const Step& step);
  const Step* find_after(uint64_t tick, const Touch& touch);
  void erase_until(uint64_t tick, Span span);
  size_t size() { return whole_.size() + selected_.size() + unsorted_.size(); }

 private:
  const Step* find_after(uint64_t tick, const Region& region);
  void sort_selections();

  Accesses whole_;
  // Sorting a selection costs more than most kernels do, and the host often learns of the access
  // before another stream asks. So selections wait, and are then kept apart from later accesses.
  Accesses selected_;
  std::vector<std::pair<std::shared_ptr<Selection>, Step>> unsorted_;
  size_t unsorted_weight_ = 0;
};

} // namespace npusim
