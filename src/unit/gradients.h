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

// Readies everything for `Parameter::take_term`. For a replicated unit, returns a signature of what stays in `.grad`.
std::uint64_t prepare_terms(ParameterGroup& unit);

// For a replicated unit whose `.grad` differs between ranks: it joins this rank's terms, as it would under DDP.
void take_back_with_existing(ParameterGroup& unit, const std::vector<at::Tensor>& terms);

// Carries this backward's gradients over to a later exchange.
void keep_gradients(ParameterGroup& unit, bool creates_graph);

void discard_kept_gradients(ParameterGroup& unit);
void note_cleared_gradients(ParameterGroup& unit, const std::vector<std::size_t>& parameters);

// For a backward with `create_graph`: the stream that it computes on. Autograd runs a node on the stream that made it.
using GraphStream = std::optional<c10::Stream>;

// Sets `.grad` for each parameter whose dtype is not `kUnused`. `write` fills this rank's flat rows, given those
// already there, if any.
using GradientWriter = std::function<void(std::size_t index, const at::Tensor& previous, const at::Tensor& total)>;
void store_gradients(ParameterGroup& unit, const std::vector<at::ScalarType>& dtypes, GraphStream graph_stream,
                     const GradientWriter& write);

}  // namespace isoshard
