// Gives each exchange of a backward its place in the reduction tree, the same on every rank.
#pragma once

#include <cstdint>
#include <vector>

#include "reduce/exchange.h"
#include "schedule/scheduled_group.h"

namespace isoshard {

// Before a backward. Starts new trees where a step has ended, and returns `groups`.
std::vector<ScheduledRef> with_trees_up_to_date(std::vector<ScheduledRef> groups);

TreePlace tree_place_of(const ParameterGroup& group, std::int64_t wave);
void require_room_for_backward(const ParameterGroup& group);
void place_in_step(const ParameterGroup& group, std::int64_t wave, OwnTerms& own);
// Tells `ready` what this rank's host or replica has already added up.
void describe_earlier_sums(const ParameterGroup& group, ReadyGradients& ready);

// If only some ranks have changed their `.grad`, all start a new tree. Any other difference is an error.
void agree_on_place(ParameterGroup& group, ByRank<ReadyGradients>& ready, OwnTerms& own);

// After a backward, for the groups whose gradients it exchanged or added to a branch. Others with the same tree move on
// with them.
void pass_wave(const std::vector<ScheduledRef>& groups);

}  // namespace isoshard
