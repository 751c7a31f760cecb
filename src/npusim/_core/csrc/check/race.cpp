#include "check/race.h"

#include "check/history.h"
#include "memory/blocks.h"
#include "memory/pinned.h"

namespace npusim::race {

namespace {

struct Actor {
  History reads;
  History writes;
  uint64_t last_tick = 0;
  uint64_t excused_tick = 0;
};

// Only the streams with accesses that the host has not seen finish.
using Actors = std::map<size_t, Actor>;

const char* kind_of(const Step& now, const Step& before, const Region& region) {
  if (is_pinned(reinterpret_cast<const void*>(region.lo))) {
    return now.stream ? "race" : "race_pinned";
  }
  const Block* block = block_at(region.lo);
  if (block && block->state == Block::State::Allocated && !block->segment->pool->serves_graphs &&
      block->serial > before.blocks_handed_out) {
    return block->segment->stream == before.stream ? "race_fresh_block" : "race_reused_block";
  }
  return "race";
}

} // namespace

void detect(const Step& step, const Clock& known, const Touch& touch, Findings& findings) {
  for (auto& [index, actor] : immortal<Actors>()) {
    const uint64_t seen = known[index];
    if (actor.last_tick <= seen) {
      continue;
    }
    const Step* write = actor.writes.find_after(seen, touch);
    const Step* before = write || !writes(touch.role) ? write : actor.reads.find_after(seen, touch);
    if (before) {
      const char* kind = kind_of(step, *before, touch.region);
      findings.push_back({kind, step, writes(touch.role), *before, write != nullptr});
    }
  }
}

void record(const Step& step, const Touch& touch) {
  Actor& actor = immortal<Actors>()[step.stream->actor];
  (writes(touch.role) ? actor.writes : actor.reads).add(touch, step);
  actor.last_tick = std::max(actor.last_tick, step.tick);
}

void forget(Span span, const Clock* clock) {
  for (auto& [index, actor] : immortal<Actors>()) {
    const uint64_t tick = clock ? (*clock)[index] : UINT64_MAX;
    actor.reads.erase_until(tick, span);
    actor.writes.erase_until(tick, span);
  }
}

void forget_what_the_host_knows() {
  // Work that was queued earlier is not ordered after what the host knows now.
  if (any_stream_parked()) {
    return;
  }
  auto& actors = immortal<Actors>();
  for (auto it = actors.begin(); it != actors.end();) {
    it = it->second.last_tick <= host.clock[it->first] ? actors.erase(it) : std::next(it);
  }
}

void excuse(const Stream& stream) {
  const auto found = immortal<Actors>().find(stream.actor);
  if (found != immortal<Actors>().end()) {
    found->second.excused_tick = found->second.last_tick;
  }
}

void forget_excused(Span span) {
  for (auto& [index, actor] : immortal<Actors>()) {
    if (actor.excused_tick) {
      actor.reads.erase_until(actor.excused_tick, span);
      actor.writes.erase_until(actor.excused_tick, span);
    }
  }
}

size_t history_size() {
  size_t size = 0;
  for (auto& [index, actor] : immortal<Actors>()) {
    size += actor.reads.size() + actor.writes.size();
  }
  return size;
}

} // namespace npusim::race
