// Moves a unit's gradients between autograd, the rank's own keeping and `.grad`. Nothing here is collective.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "unit/parameter_group.h"

namespace isoshard {

// Each parameter's `.grad` on this rank, or undefined. Throws if one does not fit its parameter.
std::vector<at::Tensor> existing_gradients(const ParameterGroup& unit);

bool has_gradients_to_exchange(const ParameterGroup& unit);
std::vector<std::size_t> parameters_with_kept_gradients(const ParameterGroup& unit);

// Readies everything for `ParameterGroup::take_terms`. For a replicated unit, returns a signature of what stays in
// `.grad`.
std::uint64_t prepare_terms(ParameterGroup& unit);
// Changes whenever that would, and changes nothing itself.
std::uint64_t foresee_existing(const ParameterGroup& unit);

// For a replicated unit whose `.grad` differs between ranks: it joins this rank's terms, as it would under DDP.
void take_back_with_existing(ParameterGroup& unit, const std::vector<at::Tensor>& terms);
// What is tried first, if some ranks have joined.
void take_back_and_clear_if_joined(ParameterGroup& unit, const std::vector<at::Tensor>& terms);

// Carries this backward's gradients over to a later exchange.
void keep_gradients(ParameterGroup& unit, bool creates_graph);

// Makes what was set aside for this wave a term of the next exchange.
void submit_wave(ParameterGroup& unit, std::int64_t wave);

// For a branch that is dealt to this rank alone. The first adds this backward's gradients to it. The second also ends
// it, and gives its totals in `cut_shape`.
void add_to_own_branch(ParameterGroup& unit);
std::vector<at::Tensor> take_own_branch(ParameterGroup& unit);
// Throws if a step was left in the middle of a branch, and this backward is not the rest of it.
void require_same_branch(const ParameterGroup& unit);

void discard_kept_gradients(ParameterGroup& unit);
void note_cleared_gradients(ParameterGroup& unit, const std::vector<std::size_t>& parameters);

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
void store_gradients(ParameterGroup& unit, const std::vector<at::ScalarType>& dtypes, GraphStream graph_stream,
                     const GradientWriter& write);

}  // namespace isoshard
