// Which way a group's gradients travel. The choice changes no bit.
#pragma once

#include <cstdint>

#include "layout/layout.h"

namespace isoshard {

// The relay takes a hop for each replica, and its last one packs a copy for each.
inline constexpr int kMostRelayedReplicas = 4;

struct Arrangement {
  int ranks = 1;
  int ranks_per_host = 1;
  int shards = 1;  // All the ranks, but under HSDP.
  bool has_tree = false;
  bool hosts_share_memory = false;
  // Of the whole group: one micro-batch's gradients, and a sum of them.
  std::int64_t term_bytes = 0;
  std::int64_t sum_bytes = 0;
  // Replicated, with so few rows that a cut by rows would leave most of the fold to the first ranks.
  bool needs_flat_cut = false;
};

// For a replicated group whose gradients have this layout.
inline bool is_cut_unevenly(const Layout& by_rows) {
  std::int64_t first = 0;
  for (std::size_t index = 0; index < by_rows.parameters(); ++index) first += by_rows.piece_in_whole(index, 0).size;
  return 4 * first * by_rows.ranks() > 5 * by_rows.whole_bytes();
}

struct Route {
  enum class Kind : std::uint8_t {
    Direct,   // direct.h
    Staged,   // staged.h
    Relayed,  // direct.h within a replica, then relay.h
  };

  Kind kind = Kind::Direct;
  int cell = 1;  // How many neighbours exchange first.
};

inline Route route_for(const Arrangement& of) {
  const int replicas = of.ranks / of.shards;
  // The last replica sends R - 1 sums. In stages, each sends (R - 1) / R of all its terms and of one sum.
  const bool is_relay_cheaper = replicas * of.sum_bytes < of.shards * of.term_bytes + of.sum_bytes;
  if (replicas > 1 && replicas <= kMostRelayedReplicas && !of.has_tree && is_relay_cheaper) {
    return {Route::Kind::Relayed, of.shards};
  }
  const bool has_hosts = 1 < of.ranks_per_host && of.ranks_per_host < of.ranks;
  if (has_hosts && (of.has_tree || replicas > 1 || of.hosts_share_memory || of.needs_flat_cut)) {
    return {Route::Kind::Staged, of.ranks_per_host};
  }
  if (replicas == 1 && !of.needs_flat_cut) return {Route::Kind::Direct, of.ranks};
  return {Route::Kind::Staged, of.ranks_per_host == 1 && of.shards > 1 ? of.shards : of.ranks};
}

}  // namespace isoshard
