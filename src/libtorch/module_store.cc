#include "libtorch/module_store.h"

#include <ATen/core/functional.h>
#include <torch/nn/modules/embedding.h>

#include <unordered_map>

#include "isoshard/error.h"
#include "isoshard/rows.h"

namespace isoshard {
namespace {

// The table is protected, and a derived class may name it for any module.
struct ParameterTable : torch::nn::Module {
  static auto& of(torch::nn::Module& module) { return module.*&ParameterTable::parameters_; }
};

bool writes_its_table(const torch::nn::Module& module) {
  const auto* table = dynamic_cast<const torch::nn::EmbeddingImpl*>(&module);
  const auto* bag = dynamic_cast<const torch::nn::EmbeddingBagImpl*>(&module);
  return (table != nullptr && table->options.max_norm()) || (bag != nullptr && bag->options.max_norm());
}

}  // namespace

ModuleStore::ModuleStore(const std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>& modules) {
  std::unordered_map<const c10::TensorImpl*, std::size_t> places;
  for (const auto& [prefix, module] : modules) {
    for (const auto& item : ParameterTable::of(*module)) {
      const at::Tensor& member = item.value();
      if (!member.defined()) continue;
      const auto [place, is_new] = places.try_emplace(member.unsafeGetTensorImpl(), entries_.size());
      if (is_new) {
        entries_.push_back({{}, member});
        stored_.push_back({.shape = member.sizes().vec(), .requires_grad = member.requires_grad()});
        if (!member.is_contiguous() && member.is_non_overlapping_and_dense()) {
          stored_.back().strides = member.strides().vec();
        }
      }
      entries_[place->second].slots.push_back({module, item.key()});
      stored_[place->second].names.push_back(prefix + item.key());
      stored_[place->second].is_written |= writes_its_table(*module);
    }
  }
}

void ModuleStore::take(const Engine& engine, c10::Device device, Strategy strategy, const WrapOptions& options) {
  const int shards = engine.ranks() / options.replicas;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const at::Tensor& member = entries_[index].member;
    StoredParameter& stored = stored_[index];
    const bool is_cast = options.precision.compute_dtype(stored.names, member.scalar_type()) != member.scalar_type();
    at::Tensor values = member.variable_data();
    if (strategy == Strategy::Shard && values.dim() > 0) {
      const Rows rows = owned_rows(values.size(0), engine.rank() % shards, shards);
      values = values.narrow(0, rows.first, rows.count).clone(at::MemoryFormat::Contiguous);
    }
    values = values.to(device);
    if (strategy == Strategy::Replicate && !is_cast && !stored.is_written) {
      member.set_data(values);
      stored.values = member;
    } else {
      member.mutable_grad().reset();
      stored.values = values.requires_grad_(stored.requires_grad);
      if (member.grad_dtype() != member.scalar_type()) stored.values.set_grad_dtype(member.grad_dtype());
    }
  }
  show_stored();
}

const std::vector<StoredParameter>& ModuleStore::parameters() {
  for (StoredParameter& stored : stored_) {
    stored.requires_grad = stored.values.requires_grad();
    const std::optional<at::ScalarType> grad_dtype = stored.values.grad_dtype();
    stored.takes_any_grad_dtype = !grad_dtype;
    stored.grad_dtype = grad_dtype == stored.values.scalar_type() ? std::nullopt : grad_dtype;
  }
  return stored_;
}

std::vector<bool> ModuleStore::trainable() {
  return c10::fmap(stored_, [](const StoredParameter& stored) { return stored.values.requires_grad(); });
}

std::vector<at::Tensor> ModuleStore::adopt(const std::vector<at::Tensor>& gathered) {
  std::vector<at::Tensor> leaves;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const at::Tensor& member = entries_[index].member;
    if (gathered[index].defined() == stored_[index].values.is_same(member)) {
      throw Error("the dtype of '", stored_[index].names[0], "' changed after replicate. Convert it before wrapping.");
    }
    if (gathered[index].defined()) member.set_data(gathered[index]);
    leaves.push_back(gathered[index].defined() ? member : at::Tensor());
  }
  return leaves;
}

void ModuleStore::show(bool members) {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    for (const Slot& slot : entries_[index].slots) {
      ParameterTable::of(*slot.module)[slot.key] = members ? entries_[index].member : stored_[index].values;
    }
  }
}

std::vector<at::Tensor> ModuleStore::gradients() {
  return c10::fmap(stored_, [](const StoredParameter& stored) { return stored.values.grad(); });
}

void ModuleStore::set_gradients(const std::vector<at::Tensor>& gradients) {
  for (std::size_t index = 0; index < stored_.size(); ++index) {
    if (gradients[index].defined()) stored_[index].values.mutable_grad() = gradients[index];
  }
}

}  // namespace isoshard
