#include "isoshard/step.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>

#include "isoshard/error.h"
#include "schedule/mesh.h"

namespace isoshard {
namespace {

// SplitMix64's last stage: every bit of the result depends on every bit of `word`.
std::uint64_t scrambled(std::uint64_t word) {
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

Deal deal_for(const Engine& engine, const StepOptions& options) {
  if (!options.micro_batches) return Deal(engine.ranks());
  return {options.dealt_by.value_or(ReductionTree()), *options.micro_batches, engine.ranks(), engine.ranks_per_host(),
          options.shards};
}

// Seeds one of torch's default generators, and puts it back when the result is destroyed.
auto seeded(c10::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  at::Tensor state = generator.get_state();
  generator.set_current_seed(seed);
  return c10::make_scope_exit([generator, state = std::move(state)]() mutable {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  });
}

}  // namespace

std::uint64_t derive_seed(std::string_view purpose, const std::vector<std::uint64_t>& numbers) {
  std::uint64_t seed = purpose.size();
  const auto absorb = [&](std::uint64_t word) { seed = scrambled((seed + 0x9e3779b97f4a7c15) ^ word); };
  for (const unsigned char letter : purpose) absorb(letter);
  for (const std::uint64_t number : numbers) absorb(number);
  return seed >> 8;
}

Step::Step(Engine engine, std::vector<Unit> model, const StepOptions& options)
    : engine_(std::move(engine)), model_(std::move(model)), options_(options), deal_(deal_for(engine_, options)) {}

void Step::make_reproducible(const std::vector<Unit>& model, const ReductionTree& tree) {
  for (const Unit& unit : model) {
    for_each_locked(unit.groups_, [](ScheduledGroup& group) {
      if (group.mesh()->network().settings().native_reduction) {
        throw Error(
            "ISOSHARD_REDUCTION is native, so the back end adds in its own order. Unset it for reproducible mode.");
      }
      group.step().make_reproducible();
      group.set_behaviour(group.asked_behaviour());
    });
  }
  Unit::set_reduction_tree(model, tree);
}

std::uint64_t Step::seed_for(std::int64_t k, std::string_view purpose) const {
  return derive_seed(purpose, {options_.seed, std::uint64_t(options_.number), std::uint64_t(k)});
}

// Calls `change(group, micro_batch)` for each group, and gives it the result.
template <typename Change>
void Step::tell(const Change& change) const {
  for (const Unit& unit : model_) {
    for_each_locked(unit.groups_, [&](ScheduledGroup& group) {
      MicroBatch micro_batch = group.step().micro_batch();
      change(group, micro_batch);
      group.set_micro_batch(micro_batch);
    });
  }
}

void Step::run(const std::function<void(std::int64_t k)>& body) const {
  if (!options_.micro_batches) throw Error("this step does not know its number of micro-batches. Set micro_batches.");
  for (std::int64_t index = 0; index < deal_.turns(); ++index) {
    const std::int64_t k = micro_batch(index);
    const std::int64_t real = k % *options_.micro_batches;
    const std::uint64_t seed = seed_for(real, "micro-batch");
    const auto on_cpu = seeded(c10::kCPU, seed);
    const auto on_device = seeded(engine_.device(), seed);
    const auto ending = c10::make_scope_exit([&] { end(); });
    begin(k, is_filler(k));
    body(real);
    finish(k);
  }
}

void Step::begin(std::int64_t k, bool is_filler) const {
  if (k < 0 || deal_.rank_of(k) != engine_.rank()) {
    throw Error("micro-batch ", k, " is not rank ", engine_.rank(), "'s. Take each k from Step::micro_batch.");
  }
  const Turn turn = deal_.turn_of(k);
  tell([&](const ScheduledGroup& group, MicroBatch& micro_batch) {
    const bool is_dealt = group.mesh() == engine_.mesh_;
    if (turn.branch > 1 && (!is_dealt || group.step().tree().level_of(turn.branch) < 0)) {
      throw Error("micro-batch ", k, " was dealt for ", engine_.ranks(), " ranks in branches of ", turn.branch,
                  ", and unit '", group.name(), "' lies on ", group.ranks(), " ranks with the reduction tree ",
                  group.step().tree().text(), ". Deal with the unit's mesh and tree.");
    }
    // A rank's experts also serve other ranks' tokens, so their gradients stay.
    micro_batch.role = is_dealt && is_filler ? MicroBatch::Role::Filler : MicroBatch::Role::Own;
    micro_batch.turn = is_dealt && options_.micro_batches && options_.dealt_by ? std::optional(turn) : std::nullopt;
  });
}

void Step::finish(std::int64_t k) const {
  if (deal_.is_round_robin() || !deal_.turn_of(k).ends_branch) return;
  std::map<std::string, const Unit*> by_id;
  for (const Unit& unit : model_) by_id[std::to_string(unit.groups_.front()->id())] = &unit;
  while (true) {
    const auto own = std::ranges::find_if(by_id, [](const auto& entry) { return entry.second->has_open_branch(); });
    const std::string id = std::ranges::max(
        engine_.share("the end of a branch of the reduction tree", own == by_id.end() ? "" : own->first));
    if (id.empty()) return;
    tell([](const ScheduledGroup& /*group*/, MicroBatch& micro_batch) { micro_batch.flushes_branch = true; });
    by_id.at(id)->reach_in_backward(/*leaves_exchanges_running=*/false);
  }
}

void Step::end() const {
  tell([](ScheduledGroup& group, MicroBatch& micro_batch) {
    micro_batch = {.held_wave = micro_batch.held_wave};
    if (TreeProgress* progress = group.step().progress()) progress->end_micro_batch();
  });
}

void Step::hold(std::optional<std::int64_t> k) const {
  const auto wave = k ? std::optional(*k < 0 ? -1 : deal_.index_of(*k)) : std::nullopt;
  tell([&](ScheduledGroup& group, MicroBatch& micro_batch) {
    // A gradient that was assigned after a micro-batch's last backward is still that one's.
    if (micro_batch.held_wave && micro_batch.held_wave != wave) keep_gradients(group, /*creates_graph=*/false);
    micro_batch.held_wave = wave;
  });
}

void Step::submit(std::int64_t k) const {
  for (const Unit& unit : model_) {
    for_each_locked(unit.groups_, [&](ScheduledGroup& group) { submit_held_terms(group, deal_.index_of(k)); });
  }
}

void Step::submit(std::int64_t k, const Unit& unit, const std::vector<at::Tensor>& gradients) {
  std::size_t count = 0;
  for_each_locked(unit.groups_, [&](ScheduledGroup& group) {
    if (group.id() == kNoGroup) throw Error("unit '", unit.name(), "' is not linked yet. Call Unit::link first.");
    count += group.parameters().size();
  });
  if (gradients.size() != count) {
    throw Error("unit '", unit.name(), "' has ", count, " parameters, and was given ", gradients.size(),
                " gradients. Give an undefined tensor for each that has none.");
  }
  auto next = gradients.begin();
  for_each_locked(unit.groups_, [&](ScheduledGroup& group) {
    const auto first = std::exchange(next, next + std::ssize(group.parameters()));
    submit_gradients(group, k, {first, next});
  });
}

void Step::stand_by(bool has_joined) const {
  const auto set_role = [&](MicroBatch::Role role) {
    if (has_joined) tell([&](ScheduledGroup& /*group*/, MicroBatch& micro_batch) { micro_batch.role = role; });
  };
  const auto ending = c10::make_scope_exit([&] { set_role(MicroBatch::Role::Own); });
  set_role(MicroBatch::Role::Joined);
  model_.at(0).reach_in_backward(/*leaves_exchanges_running=*/false);
}

void Step::add_loss(const at::Tensor& loss) {
  if (std::ranges::none_of(model_, std::mem_fn(&Unit::runs_filler)))
    losses_.push_back(loss.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
}

double Step::total_loss() const {
  return engine_.exact_sum("the reading of a step's loss", [&] { return losses_; });
}

}  // namespace isoshard
