#include "schedule/tree_places.h"

#include <algorithm>
#include <set>

#include "isoshard/error.h"

namespace isoshard {
namespace {

// Visits one group for each tree.
template <typename Visit>
void for_each_tree(const std::vector<ScheduledRef>& groups, const Visit& visit) {
  std::set<const TreeProgress*> seen{nullptr};
  for (const ScheduledRef& group : groups) {
    if (seen.insert(group->step().progress()).second) visit(*group, *group->step().progress());
  }
}

Turn turn_of(const ParameterGroup& group, std::int64_t wave) {
  if (wave != kLastWave) return {Deal(group.ranks()).micro_batch(group.rank(), wave)};
  const TreeProgress* const progress = group.step().progress();
  return group.step().turn().value_or(Turn{(progress == nullptr ? 0 : progress->position()) + group.rank()});
}

// Exchanges that are this far apart look alike, and so share their plans and recordings. Where the ranks count for
// themselves, only the whole tree's period would show that one of them has started again.
std::int64_t period_of(const ParameterGroup& group, const Turn& turn) {
  const ReductionTree& tree = group.step().tree();
  return group.step().turn() ? tree.period_for(turn.branch * (group.ranks() / turn.team)) : tree.period();
}

}  // namespace

std::vector<ScheduledRef> with_trees_up_to_date(std::vector<ScheduledRef> groups) {
  for_each_tree(groups, [](const ParameterGroup& group, TreeProgress& progress) {
    const std::optional<Turn>& turn = group.step().turn();
    turn && turn->first_of_all(group.rank()) < progress.position() ? progress.restart() : progress.follow_user();
  });
  return groups;
}

TreePlace tree_place_of(const ParameterGroup& group, std::int64_t wave) {
  const Turn turn = turn_of(group, wave);
  return {turn.first_of_all(group.rank()) % period_of(group, turn), turn.branch, turn.team, turn.ends_branch,
          group.step().backward()};
}

void require_room_for_backward(const ParameterGroup& group) {
  if (group.step().backward() < TreeProgress::kMostBackwards) return;
  throw Error("unit '", group.name(), "' has had ", TreeProgress::kMostBackwards,
              " backwards in one micro-batch, which ",
              "is the most. Begin each micro-batch with a forward of the same module, or mark it with step.run.");
}

void place_in_step(const ParameterGroup& group, std::int64_t wave, OwnTerms& own) {
  const Turn turn = turn_of(group, wave);
  own.first_of_all = turn.first_of_all(group.rank());
  own.first = turn.team > 1 ? turn.micro_batch : turn.micro_batch / turn.branch * turn.branch;
  own.ends_step = turn.ends_step && group.step().is_reproducible();
}

void describe_earlier_sums(const ParameterGroup& group, ReadyGradients& ready) {
  const auto& parameters = group.parameters();
  ready.has_replica_sums =
      group.replicas() > 1 && (!group.behaviour().sync_replicas ||
                               std::ranges::any_of(parameters, [](auto& p) { return p->kept.for_replicas.defined(); }));
  if (ready.has_replica_sums && ready.place.branch > 1) {
    throw Error("unit '", group.name(),
                "' holds gradients from backwards with requires_all_reduce off, and this step is ",
                "dealt by its reduction tree. Call finalize_backward or zero_grad first.");
  }
  if (ready.has_replica_sums && stages_replica_sums(group)) {
    for (const auto& parameter : parameters) {
      const at::Tensor& sum = parameter->kept.for_replicas;
      ready.earlier_dtypes.push_back(sum.defined() ? sum.scalar_type() : kUnused);
    }
  }
  if (ready.place.team == 1 || !ready.place.ends_branch) return;
  for (const auto& parameter : parameters) {
    const Terms& sums = parameter->kept.branches[ready.place.backward].sums;
    ready.earlier_dtypes.push_back(sums.empty() ? kUnused : sums.front().run.dtype());
  }
}

void agree_on_place(ParameterGroup& group, ByRank<ReadyGradients>& ready, OwnTerms& own) {
  TreeProgress* const progress = group.step().progress();
  if (progress == nullptr) return;
  if (ready.front().wave != kLastWave) progress->reach(own.first_of_all + group.ranks());
  const auto* other = ready.find([&](const ReadyGradients& each) { return each.place != ready.front().place; });
  if (other == nullptr) return;
  if (other->value.place.backward != ready.front().place.backward) {
    throw Error("ranks 0 and ", other->first, " disagree on whether a micro-batch of unit '", group.name(),
                "' has ended. Run the same forwards and backwards on every rank.");
  }
  const bool has_restarted = !ready.all([](const ReadyGradients& each) { return each.place.first != 0; });
  if (!has_restarted || !ready.all([](const ReadyGradients& each) { return each.place.branch == 1; })) {
    throw Error("ranks 0 and ", other->first, " are at different places in the reduction tree of unit '", group.name(),
                "'. Run the same steps of the same sampler on every rank.");
  }
  if (progress->position() != 0) progress->restart();
  own.first -= std::exchange(own.first_of_all, 0);
  ready = ready.map([](ReadyGradients each) {
    each.place.first = 0;
    return each;
  });
}

void pass_wave(const std::vector<ScheduledRef>& groups) {
  for_each_tree(groups, [](const ParameterGroup& group, TreeProgress& progress) {
    const Turn turn = turn_of(group, kLastWave);
    if (!group.behaviour().sync_gradients) return;
    const std::int64_t span = turn.ends_branch ? turn.branch * (group.ranks() / turn.team) : 0;
    progress.end_backward(turn.first_of_all(group.rank()) + span);
  });
}

}  // namespace isoshard
