// Gathers one mesh's groups outside a backward, where all ranks must need the same group at the same time.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "schedule/mesh.h"

namespace isoshard {

class ForwardPass {
 public:
  // For a gather outside any forward.
  explicit ForwardPass(Mesh& mesh) : mesh_(mesh), coordinator_(mesh.coordinator()) {}

  // For an outermost forward, whose number is not zero. Only inside one is it safe to prefetch, or to reuse a gathered
  // copy: after it, the optimizer may step at any time. `first` is the group that it begins with on this mesh, and
  // `spans_groups` says that more may follow.
  ForwardPass(ScheduledRef first, std::uint64_t number, bool spans_groups);
  void finish();
  void abandon();

  Mesh& mesh() const { return mesh_; }

  // The first leaves the transfer on its way.
  void start_gather(const ScheduledRef& group, bool records_graph);
  void gather(const ScheduledRef& group, bool records_graph);

 private:
  bool is_fresh(const ScheduledGroup& group) const;
  void begin_trials();
  std::vector<GatherRequest> choose_prefetch(const ScheduledRef& group);
  void ask_for_shards(const ScheduledRef& group, bool records_graph, bool was_watched, bool was_stale);
  void note_successor(const ScheduledRef& group);
  bool needs_no_round(const ScheduledRef& group) const;
  bool must_compare_replicas(const ScheduledGroup& group) const;
  Waiter note_upload(const ScheduledRef& group);
  void check_uploads() const;
  void drop_prefetch();
  void release_own_copies() const;
  void end();

  Mesh& mesh_;
  Coordinator& coordinator_;
  std::uint64_t number_ = 0;
  ScheduledRef first_;
  bool spans_groups_ = false;
  ScheduledRef opener_;  // Of its first round, if it must end with a closing one.
  PassNumber pass_ = 0;
  // The next forward of this model would send the same requests.
  bool is_repeatable_ = true;
  bool keeps_post_forward_shard_ = false;  // Of the group that was last asked for.
  ScheduledRef last_gathered_;
  std::uint64_t path_ = 1;
  std::set<ScheduledRef> prefetched_;

  // The device reads offloaded shards some time after the CPU has asked it to.
  struct Upload {
    std::int64_t changes = 0;  // Of the shards, when it was asked for.
    Waiter waiter = Waiter::Cpu;
  };
  std::map<ScheduledRef, Upload> uploads_;
};

}  // namespace isoshard
