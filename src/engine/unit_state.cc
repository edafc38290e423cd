#include "engine/unit_state.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "isoshard/error.h"
#include "tensor/bytes.h"

namespace isoshard {

UnitState::UnitState(std::string name, std::shared_ptr<ParameterStore> store, Strategy strategy, Precision precision,
                     int rank, int ranks)
    : name(std::move(name)),
      store_(std::move(store)),
      strategy_(strategy),
      precision_(std::move(precision)),
      rank_(rank),
      ranks_(ranks),
      layout_({}, 1) {
  precision_.validate();
}

void UnitState::set_behaviour(const Behaviour& behaviour) {
  const double factor = behaviour.divide_factor.value_or(1);
  if (!std::isnormal(static_cast<float>(factor)) || factor < 0) {
    throw Error("the gradient divide factor is ", factor,
                ". Use a positive number that fp32 can hold; 1 gives the sum.");
  }
  if (behaviour.divide_factor != behaviour_.divide_factor || behaviour.widen_lookups != behaviour_.widen_lookups) {
    signature_.reset();
  }
  behaviour_ = behaviour;
}

c10::Device UnitState::device() const {
  return parameters_.empty() ? c10::Device(c10::kCPU) : parameters_.front()->stored().values.device();
}

FoldRule UnitState::fold_rule() const { return {behaviour_.divide_factor.value_or(ranks_), precision_.reduce_dtype}; }

void UnitState::refresh() {
  const std::vector<StoredParameter>& stored = store_->parameters();
  for (const StoredParameter& parameter : stored) validate(parameter);
  const auto can_follow = [](const auto& parameter, const StoredParameter& now) { return parameter->can_follow(now); };
  if (!std::equal(parameters_.begin(), parameters_.end(), stored.begin(), stored.end(), can_follow)) rebuild(stored);
  for (std::size_t index = 0; index < stored.size(); ++index) {
    if (parameters_[index]->stored().requires_grad != stored[index].requires_grad) signature_.reset();
    parameters_[index]->follow(stored[index]);
  }
}

void UnitState::validate(const StoredParameter& stored) const {
  const Extent extent = extent_of(stored.shape, stored.values.scalar_type());
  const bool is_whole = is_replicated() || stored.shape.empty();
  const std::int64_t rows = is_whole ? extent.rows : owned_rows(extent.rows, rank_, ranks_).count;
  if (static_cast<std::int64_t>(stored.values.nbytes()) != rows * extent.row_bytes) {
    throw Error("in unit '", name, "', '", stored.names.front(), "' has shape ", at::IntArrayRef(stored.shape),
                ", so rank ", rank_, " should hold ", rows, " rows of it, but it holds ", stored.values.sizes(),
                ". Cut shards as torch.chunk does.");
  }
}

void UnitState::rebuild(const std::vector<StoredParameter>& stored) {
  release();
  std::vector<std::shared_ptr<Parameter>> parameters;
  std::vector<at::Tensor> gathered;
  std::vector<Extent> extents;
  for (const StoredParameter& parameter : stored) {
    const at::ScalarType dtype = parameter.values.scalar_type();
    const at::ScalarType compute = parameter.compute_dtype.value_or(precision_.compute_dtype(parameter.names, dtype));
    if (precision_.reduce_dtype == at::kDouble && parameter.requires_grad && dtype != at::kDouble &&
        compute != at::kDouble) {
      throw Error("reduce_dtype is float64, but in unit '", name, "', '", parameter.names.front(), "' is ",
                  dtype_name(dtype), " and is summed in float32. Leave reduce_dtype unset, or store it in float64.");
    }
    parameters.push_back(std::make_shared<Parameter>(parameter, compute, is_replicated(), ranks_, gate));
    gathered.push_back(parameters.back()->make_gathered());
    extents.push_back(parameters.back()->gathered_extent());
  }
  const std::vector<at::Tensor> leaves = store_->adopt(gathered);
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    parameters[index]->set_leaf(leaves.at(index));
    parameters[index]->detach(name);
  }
  parameters_ = std::move(parameters);
  layout_ = Layout(std::move(extents), is_replicated() ? 1 : ranks_);
  signature_.reset();
}

Description UnitState::describe() const {
  Description facts;
  const auto add = [&](const std::string& subject, std::string value) {
    facts.push_back({"In unit '" + name + "', " + subject, std::move(value)});
  };
  add("parameters are", is_replicated() ? "replicated" : "sharded");
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = *parameters_[index];
    const StoredParameter& stored = parameter.stored();
    const std::string quoted = "'" + parameter.name() + "'";
    add(c10::str("parameter ", index, " is"), "'" + c10::Join("' tied to '", stored.names) + "'");
    add(quoted + " has shape", c10::str(at::IntArrayRef(stored.shape)));
    add(quoted + " has dtype", dtype_name(stored.values.scalar_type()));
    add(quoted + " has compute dtype", dtype_name(parameter.compute_dtype()));
    add(quoted + " has requires_grad", stored.requires_grad ? "True" : "False");
  }
  add(c10::str("parameter ", parameters_.size(), " is"), "absent");
  add("reduce_dtype is", precision_.reduce_dtype ? dtype_name(*precision_.reduce_dtype) : "None");
  add("the gradient divide factor is", c10::str(std::setprecision(17), fold_rule().divisor));
  add("embedding gradients are summed in", behaviour_.widen_lookups ? "float32" : "bfloat16");
  return facts;
}

std::uint64_t UnitState::signature() {
  if (!signature_) signature_ = signature_of(describe());
  return *signature_;
}

Transfer UnitState::publish(Transport& transport) {
  const auto write = [&](std::size_t index, int /*owner*/, const at::Tensor& bytes) {
    const Parameter& parameter = *parameters_[index];
    cast_into(parameter.stored().values, view_flat(bytes, parameter.compute_dtype()));
  };
  if (is_replicated() || parameters_.empty()) return make_solo_transport()->gather(layout_, device(), write);
  ++stats.gathers;
  return transport.gather(layout_, device(), write);
}

void UnitState::start_gather(Transfer transfer) {
  arrival_ = std::move(transfer);
  residence_ = Residence::Gathering;
}

void UnitState::finish_gather() {
  if (residence_ != Residence::Gathering) return;
  residence_ = Residence::Sharded;
  const at::Tensor whole = std::exchange(arrival_, {})().front();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index]->attach(view_bytes(whole, layout_.in_whole(index)));
  }
  stats.gathered_bytes = whole.numel();
  residence_ = Residence::Gathered;
}

void UnitState::release() {
  if (residence_ == Residence::Gathered) {
    for (const auto& parameter : parameters_) parameter->detach(name);
  }
  arrival_ = {};
  stats.gathered_bytes = 0;
  schedule.is_held = false;
  residence_ = Residence::Sharded;
  show_stored();
}

void UnitState::show_gathered() {
  if (shows_gathered_) return;
  shows_gathered_ = true;
  store_->show_gathered();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index]->stored().is_assembled) parameters_[index]->set_assembled_leaf(store_->assembled(index));
  }
}

void UnitState::show_stored() {
  if (std::exchange(shows_gathered_, false)) store_->show_stored();
}

void UnitState::require_unwritten() {
  if (residence_ != Residence::Gathered) return;
  for (const auto& parameter : parameters_) {
    if (!parameter->was_written()) continue;
    if (schedule.running_calls == 0) release();
    throw Error("in unit '", name, "', '", parameter->name(),
                "' was changed in place while it was gathered. The gathered copy is read-only, and the change is lost. "
                "Change parameters outside the forward, after calling reshard().");
  }
}

bool UnitState::has_written_parameter() const {
  return std::any_of(parameters_.begin(), parameters_.end(), [](const auto& p) { return p->stored().is_written; });
}

bool UnitState::shares_memory_with(const at::Tensor& tensor) const {
  return std::any_of(parameters_.begin(), parameters_.end(),
                     [&](const auto& p) { return p->shares_memory_with(tensor); });
}

bool UnitState::widen_lookups(const std::vector<at::Tensor>& outputs, internals::Sequence since) {
  bool found = false;
  internals::redirect_lookups(outputs, since, [&](const internals::Node* accumulator) {
    for (const auto& parameter : parameters_) {
      if (!parameter->is_accumulated_by(accumulator)) continue;
      at::Tensor sink = parameter->lookup_sink();
      found = found || sink.defined();
      return sink;
    }
    return at::Tensor();
  });
  return found;
}

bool UnitState::has_gradients() const {
  return std::any_of(parameters_.begin(), parameters_.end(), [](const auto& p) { return !p->gradient().is_empty(); });
}

bool UnitState::awaits_gradients(const internals::GraphTask& task) const {
  return std::any_of(parameters_.begin(), parameters_.end(), [&](const auto& p) { return p->awaits_gradient(task); });
}

}  // namespace isoshard
