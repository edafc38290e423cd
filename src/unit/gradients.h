// Moves a unit's gradients between autograd, the rank's own keeping and `.grad`. Nothing here is collective.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "unit/parameter_group.h"

namespace isoshard {

// The k of the next backward, if a `Step` has said it. It is negative if the gradients are to be dropped.
std::optional<std::int64_t> micro_batch_of(const ParameterGroup& group);

// Throws if a backward through the group would train a table that each rank renorms on its own.
void require_trainable(const ParameterGroup& group);
// Sends the gradients of lookups in the group's tables to their fp32 sums. Returns whether there were any.
bool widen_lookups(const ParameterGroup& group, const std::vector<at::Tensor>& outputs, internals::Sequence since);
bool awaits_gradients(const ParameterGroup& group, const internals::GraphTask& task);

// Each parameter's `.grad` on this rank, or undefined. Throws if one does not fit its parameter.
std::vector<at::Tensor> existing_gradients(const ParameterGroup& group);

bool has_gradients_to_exchange(const ParameterGroup& group);
// Whether this rank has sums of a dealt branch whose last turn this is.
bool has_branch_to_end(const ParameterGroup& group);
std::vector<std::size_t> parameters_with_kept_gradients(const ParameterGroup& group);

// Readies everything for `take_terms`. For a replicated group, returns a signature of what stays in `.grad`.
std::uint64_t prepare_terms(ParameterGroup& group);
// The earliest wave that this rank has submitted terms of, or else `kLastWave`.
std::int64_t first_wave(const ParameterGroup& group);
// This rank's terms of one wave, by parameter, in `cut_shape`. The last wave has what autograd has brought, added to
// what was kept while synchronisation was off. If that ends a branch of this rank's own, it has the branch's totals.
std::vector<at::Tensor> take_terms(ParameterGroup& group, std::int64_t wave);
void put_back_terms(ParameterGroup& group, std::int64_t wave, const std::vector<at::Tensor>& terms);
// Changes whenever `prepare_terms` would, and changes nothing itself.
std::uint64_t foresee_existing(const ParameterGroup& group);

// For a replicated unit whose `.grad` differs between ranks: it joins this rank's terms, as it would under DDP.
void take_back_with_existing(ParameterGroup& group, const std::vector<at::Tensor>& terms);
// What is tried first, if some ranks have joined.
void take_back_and_clear_if_joined(ParameterGroup& group, const std::vector<at::Tensor>& terms);

// Carries this backward's gradients over to a later exchange.
void keep_gradients(ParameterGroup& group, bool creates_graph);

// Makes these whole gradients, which may be undefined, micro-batch k's terms in the next exchange.
void submit_gradients(ParameterGroup& group, std::int64_t k, const std::vector<at::Tensor>& gradients);

// From now on, an exchange may take the terms that backwards have added up for this wave.
void submit_held_terms(ParameterGroup& group, std::int64_t wave);

// Adds this backward's gradients to a branch that is dealt to this rank alone.
void add_to_own_branch(ParameterGroup& group);
// For a term that joins a branch. In reproducible mode, a backward may bring only one.
void note_micro_batch(const ParameterGroup& group, OpenBranch& branch, std::int64_t k);
[[noreturn]] void refuse_second_terms(const ParameterGroup& group);
// Throws if a step was left in the middle of a branch, and this backward is not the rest of it.
void require_same_branch(const ParameterGroup& group);

void discard_kept_gradients(ParameterGroup& group);
void note_cleared_gradients(ParameterGroup& group, const std::vector<std::size_t>& parameters);

// For a backward with `create_graph`: the stream that it computes on. Autograd runs a node on the stream that made it.
using GraphStream = std::optional<c10::Stream>;

// Where one parameter's new gradient goes: this rank's flat rows, and those already there, if any.
struct GradientTarget {
  std::size_t index;
  at::Tensor previous;
  at::Tensor total;
};

// Sets `.grad` for each parameter whose dtype is not `kUnused`. `write` fills them all.
using GradientWriter = std::function<void(const std::vector<GradientTarget>& targets)>;
void store_gradients(ParameterGroup& group, const std::vector<at::ScalarType>& dtypes, GraphStream graph_stream,
                     const GradientWriter& write);

}  // namespace isoshard
