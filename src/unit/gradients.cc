#include "unit/gradients.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "device/bytes.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "kernels/hash.h"
#include "unit/gradient_history.h"

namespace isoshard {
namespace {

at::Tensor new_gradient(const ParameterGroup& unit, const Parameter& parameter, at::ScalarType dtype) {
  const at::Tensor& values = parameter.stored().values;
  const at::Tensor gradient =
      !values.is_cpu() && values.is_contiguous()
          ? allocate(values.sizes(), dtype, values.device())
          : at::empty_like(values,
                           values.options().dtype(dtype).pinned_memory(unit.is_offloaded() && values.is_pinned()));
  // Each rank adds to its own rows of it for all, and so must know of every write.
  return unit.is_replicated() && unit.ranks() > 1 ? internals::counting_data_writes(gradient) : gradient;
}

bool keeps_any(const ParameterGroup& unit) {
  return std::any_of(unit.parameters().begin(), unit.parameters().end(), [](auto& p) { return !p->kept.is_empty(); });
}

bool is_mean(const ParameterGroup& unit) { return unit.fold_rule().divisor == unit.ranks(); }

// Takes up what the user has done to `.grad` since gradients were last kept, and returns `.grad`.
std::vector<at::Tensor> follow_user(ParameterGroup& unit) {
  std::vector<at::Tensor> existing = existing_gradients(unit);
  for (std::size_t index = 0; index < existing.size(); ++index) {
    Parameter& parameter = *unit.parameters()[index];
    if (unit.is_replicated()) {
      parameter.kept.follow(existing[index], is_mean(unit), parameter.name());
    } else if (unit.store().needs_stand_in_gradients()) {
      parameter.kept.follow_clearing(existing[index]);
    }
  }
  return existing;
}

void receive_assigned_gradients(ParameterGroup& unit) {
  for (const auto& parameter : unit.parameters()) {
    parameter->taps().receive(LocalGradient::Source::Gathered, parameter->take_assigned_gradient());
  }
}

void show_kept_gradients(ParameterGroup& unit, bool creates_graph) {
  std::vector<at::Tensor> shown = follow_user(unit);
  std::vector<at::Tensor> terms = unit.take_local_gradients();
  for (std::size_t index = 0; index < shown.size(); ++index) {
    Parameter& parameter = *unit.parameters()[index];
    const at::Tensor earlier = std::exchange(shown[index], {});
    const at::Tensor term = std::move(terms[index]);
    if (!term.defined()) continue;
    if (!earlier.defined()) {
      shown[index] = new_gradient(unit, parameter, parameter.grad_dtype(term.scalar_type()));
    } else {
      shown[index] = creates_graph ? earlier.clone() : earlier;
    }
    parameter.kept.show(term, shown[index], /*is_new=*/!earlier.defined());
    if (creates_graph) set_local_history(shown[index], earlier, parameter.gradient().take_history());
  }
  unit.store().set_gradients(shown);
}

void set_gradients_aside(ParameterGroup& unit, std::int64_t wave) {
  std::vector<at::Tensor> terms = unit.take_local_gradients();
  for (std::size_t index = 0; index < terms.size(); ++index) {
    const at::Tensor term = std::move(terms[index]);
    if (!term.defined() || wave < 0) continue;
    at::Tensor& sum = unit.parameters()[index]->kept.set_aside[wave];
    // Autograd may have passed on a tensor of the user's, such as a buffer that the next micro-batch fills.
    sum = sum.defined() ? add_widened(sum, term) : term.clone();
  }
}

void leave_stand_in_gradients(ParameterGroup& unit) {
  std::vector<at::Tensor> existing = existing_gradients(unit);
  for (std::size_t index = 0; index < existing.size(); ++index) {
    Parameter& parameter = *unit.parameters()[index];
    if (parameter.kept.is_empty()) continue;
    if (!existing[index].defined()) {
      existing[index] = new_gradient(unit, parameter, parameter.grad_dtype(parameter.compute_dtype()));
      fill_with_nothing(existing[index]);
    }
    parameter.kept.note(existing[index]);
  }
  unit.store().set_gradients(existing);
}

}  // namespace

std::vector<at::Tensor> existing_gradients(const ParameterGroup& unit) {
  std::vector<at::Tensor> gradients = unit.store().gradients();
  if (gradients.size() != unit.parameters().size()) {
    throw Error("unit '", unit.name(), "' gained or lost a parameter between a forward and its backward. ",
                "Change the model between steps.");
  }
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const at::Tensor& gradient = gradients[index];
    const at::Tensor& values = unit.parameters()[index]->stored().values;
    if (!gradient.defined() || (gradient.layout() == at::kStrided && !is_subclass(gradient) &&
                                gradient.sizes() == values.sizes() && gradient.device() == values.device())) {
      continue;
    }
    throw Error("in unit '", unit.name(), "', this rank holds ", values.sizes(), " of '",
                unit.parameters()[index]->name(), "' on ", values.device(),
                ", and its .grad is not a plain dense tensor like that: it is ", gradient.sizes(), " on ",
                gradient.device(), ". Clear it, or give it one that is.");
  }
  return gradients;
}

bool has_gradients_to_exchange(const ParameterGroup& unit) {
  const bool ends_branch = unit.behaviour().turn && unit.behaviour().turn->ends_branch;
  return std::any_of(unit.parameters().begin(), unit.parameters().end(), [&](const auto& parameter) {
    return !parameter->gradient().is_empty() || parameter->kept.has_local_sum() || parameter->has_assigned_gradient() ||
           !parameter->kept.apart.empty() ||
           (unit.behaviour().sync_replicas && parameter->kept.for_replicas.defined()) ||
           (ends_branch && !parameter->kept.branch.sums.empty());
  });
}

std::vector<std::size_t> parameters_with_kept_gradients(const ParameterGroup& unit) {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < unit.parameters().size(); ++index) {
    const Parameter& parameter = *unit.parameters()[index];
    if (!parameter.kept.is_empty() || parameter.kept.branch.is_open() || parameter.has_assigned_gradient())
      indices.push_back(index);
  }
  return indices;
}

std::uint64_t prepare_terms(ParameterGroup& unit) {
  receive_assigned_gradients(unit);
  if (!unit.is_replicated() || unit.parameters().empty()) {
    if (keeps_any(unit)) follow_user(unit);
    return 0;
  }
  const std::vector<at::Tensor> existing = follow_user(unit);
  std::uint64_t signature = 1;
  for (std::size_t index = 0; index < existing.size(); ++index) {
    KeptGradient& kept = unit.parameters()[index]->kept;
    kept.hide(existing[index]);
    if (unit.ranks() > 1) signature = mix_into(signature, kept.signature_of(existing[index]));
  }
  return signature;
}

std::uint64_t foresee_existing(const ParameterGroup& unit) {
  if (!unit.is_replicated() || unit.parameters().empty() || unit.ranks() == 1) return 0;
  const std::vector<at::Tensor> existing = existing_gradients(unit);
  std::uint64_t signature = 1;
  for (std::size_t index = 0; index < existing.size(); ++index) {
    signature = mix_into(signature, unit.parameters()[index]->kept.foresee_signature(existing[index]));
  }
  return signature;
}

void take_back_with_existing(ParameterGroup& unit, const std::vector<at::Tensor>& terms) {
  if (!is_mean(unit) || unit.folds_own_branch()) {
    throw Error("in unit '", unit.name(), "', the gradients that are in .grad already differ between ranks, and it is ",
                "not known whether they should be summed. Call zero_grad on every rank. Add a rank's own gradients ",
                "by a backward, or assign them after one under no_sync.");
  }
  const std::vector<at::Tensor> existing = existing_gradients(unit);
  for (std::size_t index = 0; index < existing.size(); ++index) {
    KeptGradient& kept = unit.parameters()[index]->kept;
    kept.add(existing[index]);
    kept.add(terms[index]);
    if (existing[index].defined()) fill_with_nothing(existing[index]);
    kept.note_cleared(existing[index]);
  }
}

void take_back_and_clear_if_joined(ParameterGroup& unit, const std::vector<at::Tensor>& terms) {
  for (std::size_t index = 0; index < terms.size(); ++index) {
    if (terms[index].defined()) unit.parameters()[index]->gradient().add(LocalGradient::Source::Stored, terms[index]);
    if (unit.behaviour().has_joined) unit.store().clear_gradient(index);
  }
}

void add_to_own_branch(ParameterGroup& unit) {
  const std::int64_t k = unit.behaviour().turn.value_or(Turn()).micro_batch;
  std::vector<TreeJob> jobs;
  std::vector<at::Tensor> terms = unit.take_terms();
  for (std::size_t index = 0; index < terms.size(); ++index) {
    const auto& parameter = unit.parameters()[index];
    const at::Tensor term = std::move(terms[index]);
    if (!term.defined()) continue;
    parameter->kept.branch.sums.push_back({view_flat(term, term.scalar_type()), k});
    jobs.push_back({&parameter->kept.branch.sums, parameter->sum_dtype(term.scalar_type())});
  }
  fold_branches(jobs, unit.tree(), 0, k + 1, unit.fold_rule().divisor);
}

std::vector<at::Tensor> take_own_branch(ParameterGroup& unit) {
  add_to_own_branch(unit);
  std::vector<TreeJob> jobs;
  for (const auto& parameter : unit.parameters()) {
    PartialSums& sums = parameter->kept.branch.sums;
    if (!sums.empty()) jobs.push_back({&sums, sums.front().run.dtype()});
  }
  close_branches(jobs, unit.tree(), unit.fold_rule().divisor);
  std::vector<at::Tensor> totals;
  for (const auto& parameter : unit.parameters()) {
    const PartialSums sums = std::exchange(parameter->kept.branch, {}).sums;
    totals.push_back(sums.empty() ? at::Tensor() : sums.front().run.term(0).view(parameter->cut_shape()));
  }
  return totals;
}

void require_same_branch(const ParameterGroup& unit) {
  const std::optional<Turn>& turn = unit.behaviour().turn;
  for (const auto& parameter : unit.parameters()) {
    const std::optional<std::int64_t>& last = parameter->kept.branch.micro_batch;
    if (!last || (turn && *last <= turn->micro_batch && *last / turn->branch == turn->micro_batch / turn->branch))
      continue;
    throw Error("unit '", unit.name(), "' holds gradients of a step that stopped before the end of a branch of its ",
                "reduction tree. Run a backward for each of a step's micro-batches, or call zero_grad to drop them.");
  }
}

void keep_gradients(ParameterGroup& unit, bool creates_graph) {
  const auto& parameters = unit.parameters();
  if (const std::optional<Turn>& turn = unit.behaviour().turn; turn && !turn->ends_branch) {
    for (const auto& parameter : parameters) {
      if (parameter->stored().requires_grad) parameter->kept.branch.micro_batch = turn->micro_batch;
    }
  } else if (turn) {
    for (const auto& parameter : parameters) parameter->kept.branch.micro_batch.reset();
  }
  receive_assigned_gradients(unit);
  if (const std::optional<std::int64_t>& wave = unit.behaviour().set_aside_wave) set_gradients_aside(unit, *wave);
  const bool has_new =
      std::any_of(parameters.begin(), parameters.end(), [](auto& p) { return !p->gradient().is_empty(); });
  if (has_new && unit.is_replicated()) return show_kept_gradients(unit, creates_graph);
  const bool needs_stand_ins = !unit.is_replicated() && unit.store().needs_stand_in_gradients();
  if (needs_stand_ins && keeps_any(unit)) follow_user(unit);
  std::vector<at::Tensor> terms = unit.take_local_gradients();
  for (std::size_t index = 0; index < terms.size(); ++index)
    parameters[index]->kept.add(std::exchange(terms[index], {}));
  if (needs_stand_ins && keeps_any(unit)) leave_stand_in_gradients(unit);
}

void submit_wave(ParameterGroup& unit, std::int64_t wave) {
  for (const auto& parameter : unit.parameters()) {
    if (auto sum = parameter->kept.set_aside.extract(wave))
      parameter->kept.apart[wave] = parameter->as_term(sum.mapped());
  }
}

void discard_kept_gradients(ParameterGroup& unit) {
  const bool shows = unit.is_replicated() && keeps_any(unit);
  const std::vector<at::Tensor> existing = shows ? follow_user(unit) : std::vector<at::Tensor>();
  for (std::size_t index = 0; index < unit.parameters().size(); ++index) {
    Parameter& parameter = *unit.parameters()[index];
    if (shows && !parameter.kept.hide(existing[index])) {
      // An optimizer skips a missing gradient, but not one of zeros.
      if (parameter.kept.is_shown_in_new_grad()) {
        unit.store().clear_gradient(index);
      } else {
        parameter.kept.note_cleared(existing[index].zero_());
      }
    }
    parameter.kept.forget();
    parameter.take_assigned_gradient();
    parameter.gradient().discard();
  }
}

void note_cleared_gradients(ParameterGroup& unit, const std::vector<std::size_t>& parameters) {
  const std::vector<at::Tensor> existing = unit.is_replicated() ? unit.store().gradients() : std::vector<at::Tensor>();
  for (const std::size_t index : parameters) {
    if (index >= unit.parameters().size()) continue;
    Parameter& parameter = *unit.parameters()[index];
    parameter.kept.forget();
    parameter.take_assigned_gradient();
    parameter.gradient().take_history();
    if (index < existing.size()) parameter.kept.note_cleared(existing[index]);
  }
}

void store_gradients(ParameterGroup& unit, const std::vector<at::ScalarType>& dtypes, GraphStream graph_stream,
                     const GradientWriter& write) {
  const auto making_nodes = [&](const auto& step) {
    const c10::OptionalStreamGuard guard(graph_stream);
    return step();
  };
  const std::vector<at::Tensor> existing = making_nodes([&] { return existing_gradients(unit); });
  std::vector<at::Tensor> totals(existing.size());
  std::vector<GradientTarget> targets;
  for (std::size_t index = 0; index < totals.size(); ++index) {
    const Parameter& parameter = *unit.parameters()[index];
    const at::Tensor& previous = existing[index];
    if (dtypes[index] == kUnused) continue;
    // As in autograd, a gradient that is there changes in place, unless a graph is being made of it. A new one gets new
    // memory, since the user may still hold the last step's.
    const bool is_in_place = previous.defined() && !graph_stream;
    const at::Tensor& total = totals[index] = is_in_place ? previous : new_gradient(unit, parameter, dtypes[index]);
    if (is_in_place) total.unsafeGetTensorImpl()->bump_version();
    const at::Tensor flat = parameter.flat_rows(total);
    targets.push_back(
        {index, is_in_place ? flat : (previous.defined() ? parameter.flat_rows(previous) : previous), flat});
  }
  write(targets);
  for (const GradientTarget& target : targets) {
    Parameter& parameter = *unit.parameters()[target.index];
    const at::Tensor& total = totals[target.index];
    const at::Tensor rows = parameter.rows_first(total);
    if (!rows.is_contiguous()) rows.copy_(target.total.view(rows.sizes()));
    const std::vector<at::Tensor> history = parameter.gradient().take_history();
    if (graph_stream)
      making_nodes([&] { set_exchanged_history(unit, parameter, total, existing[target.index], history); });
    if (unit.is_replicated()) parameter.kept.note(total);
    parameter.taps().note_exchanged();
  }
  making_nodes([&] { unit.store().set_gradients(totals); });
}

}  // namespace isoshard
