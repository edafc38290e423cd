#include "unit/gradients.h"

#include <ATen/core/functional.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "device/bytes.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "isoshard/fingerprint.h"
#include "kernels/hash.h"
#include "unit/gradient_history.h"

namespace isoshard {
namespace {

at::Tensor new_gradient(const ParameterGroup& group, const Parameter& parameter, at::ScalarType dtype) {
  const at::Tensor& values = parameter.stored().values;
  const at::Tensor gradient =
      !values.is_cpu() && values.is_contiguous()
          ? allocate(values.sizes(), dtype, values.device())
          : at::empty_like(values,
                           values.options().dtype(dtype).pinned_memory(group.is_offloaded() && values.is_pinned()));
  // Each rank adds to its own rows of it for all, and so must know of every write.
  return group.is_replicated() && group.ranks() > 1 ? internals::counting_data_writes(gradient) : gradient;
}

bool keeps_any(const ParameterGroup& group) {
  return std::ranges::any_of(group.parameters(), [](auto& p) { return !p->kept.is_empty(); });
}

bool is_mean(const ParameterGroup& group) { return group.fold_rule().divisor == group.ranks(); }

// Takes up what the user has done to `.grad` since gradients were last kept, and returns `.grad`.
std::vector<at::Tensor> follow_user(ParameterGroup& group) {
  std::vector<at::Tensor> existing = existing_gradients(group);
  for (std::size_t index = 0; index < existing.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    if (group.is_replicated()) {
      parameter.kept.follow(existing[index], is_mean(group), parameter.name());
    } else if (group.store().needs_placeholder_gradients()) {
      parameter.kept.follow_clearing(existing[index]);
    }
  }
  return existing;
}

// What autograd has brought, by parameter. Every term leaves through here, so that a ledger sees each once.
std::vector<at::Tensor> take_local_gradients(ParameterGroup& group) {
  std::vector<at::Tensor> gradients = c10::fmap(group.parameters(), [](const auto& p) { return p->gradient().take(); });
  const auto first = std::ranges::find_if(gradients, [](const at::Tensor& g) { return g.defined(); });
  if (group.behaviour().fingerprints_terms && first != gradients.end()) {
    const auto as_part = [&](const at::Tensor& g) {
      return TensorPart{.values = g, .divisor = group.fold_rule().divisor};
    };
    const at::Tensor fingerprints = additive_fingerprints(c10::fmap(gradients, as_part), first->device());
    group.step().term_fingerprints.push_back({fingerprints, micro_batch_of(group)});
  }
  return gradients;
}

void receive_assigned_gradients(ParameterGroup& group) {
  for (const auto& parameter : group.parameters()) {
    parameter->taps().receive(LocalGradient::Source::Gathered, parameter->take_assigned_gradient());
  }
}

void show_kept_gradients(ParameterGroup& group, bool creates_graph) {
  std::vector<at::Tensor> shown = follow_user(group);
  std::vector<at::Tensor> terms = take_local_gradients(group);
  for (std::size_t index = 0; index < shown.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    const at::Tensor earlier = std::exchange(shown[index], {});
    const at::Tensor term = std::move(terms[index]);
    if (!term.defined()) continue;
    if (!earlier.defined()) {
      shown[index] = new_gradient(group, parameter, parameter.grad_dtype(term.scalar_type()));
    } else {
      shown[index] = creates_graph ? earlier.clone() : earlier;
    }
    parameter.kept.show(term, shown[index], /*is_new=*/!earlier.defined());
    if (creates_graph) set_local_history(shown[index], earlier, parameter.gradient().take_history());
  }
  group.store().set_gradients(shown);
}

std::int64_t own_micro_batch(const ParameterGroup& group, std::int64_t wave) {
  return Deal(group.ranks()).micro_batch(group.rank(), wave);
}

void hold_gradients(ParameterGroup& group, std::int64_t wave) {
  std::vector<at::Tensor> terms = take_local_gradients(group);
  for (std::size_t index = 0; index < terms.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    const at::Tensor gradient = std::move(terms[index]);
    if (!gradient.defined() || wave < 0) continue;
    const std::int64_t k = own_micro_batch(group, wave);
    if (const auto sum = find_term(parameter.kept.held, k); sum != parameter.kept.held.end()) {
      sum->run = add_widened(sum->run.tensor(), parameter.as_term(gradient));
    } else {
      // Autograd may have passed on a tensor of the user's, such as a buffer that the next micro-batch fills.
      put_term(parameter.kept.held, k, parameter.as_term(gradient).clone(), /*is_held=*/true);
    }
  }
}

void leave_placeholder_gradients(ParameterGroup& group) {
  std::vector<at::Tensor> existing = existing_gradients(group);
  for (std::size_t index = 0; index < existing.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    if (parameter.kept.is_empty()) continue;
    if (!existing[index].defined()) {
      existing[index] = new_gradient(group, parameter, parameter.grad_dtype(parameter.compute_dtype()));
      fill_negative_zero(existing[index]);
    }
    parameter.kept.note(existing[index]);
  }
  group.store().set_gradients(existing);
}

std::vector<at::Tensor> take_last_terms(ParameterGroup& group) {
  std::vector<at::Tensor> terms = take_local_gradients(group);
  for (std::size_t index = 0; index < terms.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    terms[index] = parameter.as_term(add_widened(parameter.kept.take(), terms[index]));
  }
  return terms;
}

OpenBranch& branch_of(const ParameterGroup& group, Parameter& parameter) {
  return parameter.kept.branches[group.step().backward()];
}

std::vector<at::Tensor> take_own_branch(ParameterGroup& group) {
  add_to_own_branch(group);
  std::vector<TreeJob> jobs;
  for (const auto& parameter : group.parameters()) {
    Terms& sums = branch_of(group, *parameter).sums;
    if (!sums.empty()) jobs.push_back({&sums, sums.front().run.dtype()});
  }
  close_branches(jobs, group.step().tree(), group.fold_rule().divisor);
  std::vector<at::Tensor> totals;
  for (const auto& parameter : group.parameters()) {
    const Terms sums = std::exchange(branch_of(group, *parameter), {}).sums;
    totals.push_back(sums.empty() ? at::Tensor() : sums.front().run.term(0).view(parameter->cut_shape()));
  }
  return totals;
}

}  // namespace

std::optional<std::int64_t> micro_batch_of(const ParameterGroup& group) {
  const auto& [role, turn, held_wave, flushes_branch] = group.step().micro_batch();
  if (held_wave) return *held_wave < 0 ? -1 : own_micro_batch(group, *held_wave);
  return turn ? std::optional(turn->micro_batch) : std::nullopt;
}

void require_trainable(const ParameterGroup& group) {
  for (const auto& parameter : group.parameters()) {
    if (!parameter->stored().is_written || !parameter->stored().requires_grad) continue;
    throw Error("in unit '", group.name(), "', '", parameter->name(), "' is trained and has max_norm. Each rank would ",
                "renorm only its own copy of the rows that it looks up, and the stored table would grow without ",
                "limit. Set max_norm=None, and after each step run, under no_grad, ",
                "weight.div_((weight.norm(dim=1, keepdim=True) / max_norm).clamp(min=1)).");
  }
}

bool widen_lookups(const ParameterGroup& group, const std::vector<at::Tensor>& outputs, internals::Sequence since) {
  bool found = false;
  internals::redirect_lookups(outputs, since, [&](const internals::Node* accumulator) {
    for (const auto& parameter : group.parameters()) {
      if (!parameter->taps().is_accumulator(accumulator)) continue;
      at::Tensor sink = parameter->lookup_sink();
      found = found || sink.defined();
      return sink;
    }
    return at::Tensor();
  });
  return found;
}

bool awaits_gradients(const ParameterGroup& group, const internals::GraphTask& task) {
  return std::ranges::any_of(group.parameters(), [&](const auto& p) { return p->taps().awaits_gradient(task); });
}

std::vector<at::Tensor> existing_gradients(const ParameterGroup& group) {
  std::vector<at::Tensor> gradients = group.store().gradients();
  if (gradients.size() != group.parameters().size()) {
    throw Error("unit '", group.name(), "' gained or lost a parameter between a forward and its backward. ",
                "Change the model between steps.");
  }
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const at::Tensor& gradient = gradients[index];
    const at::Tensor& values = group.parameters()[index]->stored().values;
    if (!gradient.defined() || (gradient.layout() == at::kStrided && !is_subclass(gradient) &&
                                gradient.sizes() == values.sizes() && gradient.device() == values.device())) {
      continue;
    }
    throw Error("in unit '", group.name(), "', this rank holds ", values.sizes(), " of '",
                group.parameters()[index]->name(), "' on ", values.device(),
                ", and its .grad is not a plain dense tensor like that: it is ", gradient.sizes(), " on ",
                gradient.device(), ". Clear it, or give it one that is.");
  }
  return gradients;
}

bool has_gradients_to_exchange(const ParameterGroup& group) {
  return std::ranges::any_of(group.parameters(), [&](const auto& parameter) {
    return !parameter->gradient().is_empty() || parameter->kept.has_local_sum() || parameter->has_assigned_gradient() ||
           parameter->kept.count_submitted() > 0 ||
           (group.behaviour().sync_replicas && parameter->kept.for_replicas.defined());
  });
}

bool has_branch_to_end(const ParameterGroup& group) {
  return group.step().turn() && group.step().turn()->ends_branch &&
         std::ranges::any_of(group.parameters(), [](const auto& p) { return p->kept.has_branch_sums(); });
}

std::vector<std::size_t> parameters_with_kept_gradients(const ParameterGroup& group) {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < group.parameters().size(); ++index) {
    const Parameter& parameter = *group.parameters()[index];
    if (!parameter.kept.is_empty() || parameter.kept.has_open_branch() || parameter.has_assigned_gradient())
      indices.push_back(index);
  }
  return indices;
}

std::uint64_t prepare_terms(ParameterGroup& group) {
  receive_assigned_gradients(group);
  if (!group.is_replicated() || group.parameters().empty()) {
    if (keeps_any(group)) follow_user(group);
    return 0;
  }
  const std::vector<at::Tensor> existing = follow_user(group);
  std::uint64_t signature = 1;
  for (std::size_t index = 0; index < existing.size(); ++index) {
    KeptGradient& kept = group.parameters()[index]->kept;
    kept.hide(existing[index]);
    if (group.ranks() > 1) signature = mix_into(signature, kept.signature_of(existing[index]));
  }
  return signature;
}

std::int64_t first_wave(const ParameterGroup& group) {
  std::int64_t wave = kLastWave;
  for (const auto& parameter : group.parameters()) {
    const auto sum = std::ranges::find(parameter->kept.held, false, &PartialSum::is_held);
    if (sum != parameter->kept.held.end()) wave = std::min(wave, Deal(group.ranks()).index_of(sum->first));
  }
  return wave;
}

std::vector<at::Tensor> take_terms(ParameterGroup& group, std::int64_t wave) {
  if (wave == kLastWave) return group.step().folds_own_branch() ? take_own_branch(group) : take_last_terms(group);
  return c10::fmap(group.parameters(), [&](const auto& parameter) {
    Terms& held = parameter->kept.held;
    const auto sum = find_term(held, own_micro_batch(group, wave));
    if (sum == held.end() || sum->is_held) return at::Tensor();
    at::Tensor term = sum->run.tensor();
    held.erase(sum);
    return term;
  });
}

void put_back_terms(ParameterGroup& group, std::int64_t wave, const std::vector<at::Tensor>& terms) {
  for (std::size_t index = 0; index < terms.size(); ++index) {
    if (!terms[index].defined()) continue;
    put_term(group.parameters()[index]->kept.held, own_micro_batch(group, wave), terms[index], /*is_held=*/false);
  }
}

void submit_held_terms(ParameterGroup& group, std::int64_t wave) {
  for (const auto& parameter : group.parameters()) {
    const auto sum = find_term(parameter->kept.held, own_micro_batch(group, wave));
    if (sum != parameter->kept.held.end()) sum->is_held = false;
  }
}

std::uint64_t foresee_existing(const ParameterGroup& group) {
  if (!group.is_replicated() || group.parameters().empty() || group.ranks() == 1) return 0;
  const std::vector<at::Tensor> existing = existing_gradients(group);
  std::uint64_t signature = 1;
  for (std::size_t index = 0; index < existing.size(); ++index) {
    signature = mix_into(signature, group.parameters()[index]->kept.foresee_signature(existing[index]));
  }
  return signature;
}

void take_back_with_existing(ParameterGroup& group, const std::vector<at::Tensor>& terms) {
  if (!is_mean(group) || group.step().folds_own_branch()) {
    throw Error("in unit '", group.name(),
                "', the gradients that are in .grad already differ between ranks, and it is ",
                "not known whether they should be summed. Call zero_grad on every rank. Add a rank's own gradients ",
                "by a backward, or assign them after one under no_sync.");
  }
  const std::vector<at::Tensor> existing = existing_gradients(group);
  for (std::size_t index = 0; index < existing.size(); ++index) {
    KeptGradient& kept = group.parameters()[index]->kept;
    kept.add(existing[index]);
    kept.add(terms[index]);
    if (existing[index].defined()) fill_negative_zero(existing[index]);
    kept.note_cleared(existing[index]);
  }
}

void take_back_and_clear_if_joined(ParameterGroup& group, const std::vector<at::Tensor>& terms) {
  for (std::size_t index = 0; index < terms.size(); ++index) {
    if (terms[index].defined()) group.parameters()[index]->gradient().add(LocalGradient::Source::Stored, terms[index]);
    if (group.step().has_joined()) group.store().clear_gradient(index);
  }
}

void add_to_own_branch(ParameterGroup& group) {
  const std::int64_t k = group.step().turn().value_or(Turn()).micro_batch;
  std::vector<TreeJob> jobs;
  std::vector<at::Tensor> terms = take_last_terms(group);
  for (std::size_t index = 0; index < terms.size(); ++index) {
    const auto& parameter = group.parameters()[index];
    const at::Tensor term = std::move(terms[index]);
    if (!term.defined()) continue;
    OpenBranch& branch = branch_of(group, *parameter);
    note_micro_batch(group, branch, k);
    branch.sums.push_back({view_flat(term, term.scalar_type()), k});
    jobs.push_back({&branch.sums, parameter->sum_dtype(term.scalar_type())});
  }
  fold_branches(jobs, group.step().tree(), 0, k + 1, group.fold_rule().divisor);
}

void refuse_second_terms(const ParameterGroup& group) {
  throw Error("unit '", group.name(), "' got gradients twice in one backward, as from nested reentrant checkpoints, ",
              "and their order would depend on the ranks. Checkpoint with use_reentrant=False.");
}

void note_micro_batch(const ParameterGroup& group, OpenBranch& branch, std::int64_t k) {
  if (std::exchange(branch.last_term, k) == k && group.step().is_reproducible()) refuse_second_terms(group);
}

void require_same_branch(const ParameterGroup& group) {
  const std::optional<Turn>& turn = group.step().turn();
  for (const auto& parameter : group.parameters()) {
    const std::optional<std::int64_t>& last = parameter->kept.last_in_branch;
    if (!last || (turn && *last <= turn->micro_batch && *last / turn->branch == turn->micro_batch / turn->branch))
      continue;
    throw Error("unit '", group.name(), "' holds gradients of a step that stopped before the end of a branch of its ",
                "reduction tree. Run a backward for each of a step's micro-batches, or call zero_grad to drop them.");
  }
}

void keep_gradients(ParameterGroup& group, bool creates_graph) {
  const auto& parameters = group.parameters();
  if (const std::optional<Turn>& turn = group.step().turn(); turn && !turn->ends_branch) {
    for (const auto& parameter : parameters) {
      if (parameter->stored().requires_grad) parameter->kept.last_in_branch = turn->micro_batch;
    }
  } else if (turn) {
    for (const auto& parameter : parameters) parameter->kept.last_in_branch.reset();
  }
  receive_assigned_gradients(group);
  if (const std::optional<std::int64_t>& wave = group.step().micro_batch().held_wave) hold_gradients(group, *wave);
  const bool has_new = std::ranges::any_of(parameters, [](auto& p) { return !p->gradient().is_empty(); });
  if (has_new && group.is_replicated()) return show_kept_gradients(group, creates_graph);
  const bool needs_placeholders = !group.is_replicated() && group.store().needs_placeholder_gradients();
  if (needs_placeholders && keeps_any(group)) follow_user(group);
  std::vector<at::Tensor> terms = take_local_gradients(group);
  for (std::size_t index = 0; index < terms.size(); ++index)
    parameters[index]->kept.add(std::exchange(terms[index], {}));
  if (needs_placeholders && keeps_any(group)) leave_placeholder_gradients(group);
}

void submit_gradients(ParameterGroup& group, std::int64_t k, const std::vector<at::Tensor>& gradients) {
  if (k < 0 || Deal(group.ranks()).rank_of(k) != group.rank()) {
    throw Error("micro-batch ", k, " is not rank ", group.rank(), "'s. Give micro-batch k to rank k mod ",
                group.ranks(), ".");
  }
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Parameter& parameter = *group.parameters()[index];
    const at::Tensor& gradient = gradients[index];
    if (!gradient.defined()) continue;
    const bool fits = gradient.layout() == at::kStrided && !is_subclass(gradient) &&
                      gradient.device() == group.device() &&
                      gradient.sizes() == at::IntArrayRef(parameter.stored().shape) &&
                      (parameter.stored().values.is_complex() ? gradient.is_complex() : gradient.is_floating_point());
    const auto earlier = find_term(parameter.kept.held, k);
    if (!fits || !parameter.stored().requires_grad || (earlier != parameter.kept.held.end() && !earlier->is_held)) {
      throw Error("in unit '", group.name(), "', '", parameter.name(), "' cannot take ",
                  dtype_name(gradient.scalar_type()), gradient.sizes(), " for micro-batch ", k,
                  ". Give a trainable parameter one plain gradient of its whole shape for each micro-batch, on ",
                  group.device(), ".");
    }
  }
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    if (gradients[index].defined())
      put_term(parameter.kept.held, k, parameter.as_term(gradients[index].detach().clone()), /*is_held=*/false);
  }
  keep_gradients(group, /*creates_graph=*/false);
}

void discard_kept_gradients(ParameterGroup& group) {
  const bool shows = group.is_replicated() && keeps_any(group);
  const std::vector<at::Tensor> existing = shows ? follow_user(group) : std::vector<at::Tensor>();
  for (std::size_t index = 0; index < group.parameters().size(); ++index) {
    Parameter& parameter = *group.parameters()[index];
    if (shows && !parameter.kept.hide(existing[index])) {
      // An optimizer skips a missing gradient, but not one of zeros.
      if (parameter.kept.is_shown_in_new_grad()) {
        group.store().clear_gradient(index);
      } else {
        parameter.kept.note_cleared(existing[index].zero_());
      }
    }
    parameter.kept.forget();
    parameter.take_assigned_gradient();
    parameter.gradient().discard();
  }
}

void note_cleared_gradients(ParameterGroup& group, const std::vector<std::size_t>& parameters) {
  const std::vector<at::Tensor> existing =
      group.is_replicated() ? group.store().gradients() : std::vector<at::Tensor>();
  for (const std::size_t index : parameters) {
    if (index >= group.parameters().size()) continue;
    Parameter& parameter = *group.parameters()[index];
    parameter.kept.forget();
    parameter.take_assigned_gradient();
    parameter.gradient().take_history();
    if (index < existing.size()) parameter.kept.note_cleared(existing[index]);
  }
}

void store_gradients(ParameterGroup& group, const std::vector<at::ScalarType>& dtypes, GraphStream graph_stream,
                     const GradientWriter& write) {
  const auto making_nodes = [&](const auto& step) {
    const c10::OptionalStreamGuard guard(graph_stream);
    return step();
  };
  const std::vector<at::Tensor> existing = making_nodes([&] { return existing_gradients(group); });
  std::vector<at::Tensor> totals(existing.size());
  std::vector<GradientTarget> targets;
  for (std::size_t index = 0; index < totals.size(); ++index) {
    const Parameter& parameter = *group.parameters()[index];
    const at::Tensor& previous = existing[index];
    if (dtypes[index] == kUnused) continue;
    // As in autograd, a gradient that is there changes in place, unless a graph is being made of it. A new one gets new
    // memory, since the user may still hold the last step's.
    const bool is_in_place = previous.defined() && !graph_stream;
    const at::Tensor& total = totals[index] = is_in_place ? previous : new_gradient(group, parameter, dtypes[index]);
    if (is_in_place) total.unsafeGetTensorImpl()->bump_version();
    const at::Tensor flat = parameter.flat_rows(total);
    targets.push_back(
        {index, is_in_place ? flat : (previous.defined() ? parameter.flat_rows(previous) : previous), flat});
  }
  write(targets);
  for (const GradientTarget& target : targets) {
    Parameter& parameter = *group.parameters()[target.index];
    const at::Tensor& total = totals[target.index];
    const at::Tensor rows = parameter.rows_first(total);
    if (!rows.is_contiguous()) rows.copy_(target.total.view(rows.sizes()));
    const std::vector<at::Tensor> history = parameter.gradient().take_history();
    if (graph_stream)
      making_nodes([&] { set_exchanged_history(group, parameter, total, existing[target.index], history); });
    if (group.is_replicated()) parameter.kept.note(total);
    parameter.taps().note_exchanged();
  }
  making_nodes([&] { group.store().set_gradients(totals); });
}

}  // namespace isoshard
