// A module that `Job::shard` or `Job::replicate` has wrapped. Call it, register it or put it in a `Sequential` in
// the place of the module itself.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "isoshard/unit.h"

namespace isoshard {

using TensorVisitor = std::function<void(at::Tensor&)>;

// Reaches the tensors in an argument or a result. For a struct of your own, add an overload in its namespace.
inline void visit_tensors(at::Tensor& tensor, const TensorVisitor& visit) {
  if (tensor.defined()) visit(tensor);
}

template <typename T>
requires std::is_arithmetic_v<T>
void visit_tensors(T& /*number*/, const TensorVisitor& /*visit*/) {}

template <typename T>
void visit_tensors(std::optional<T>& value, const TensorVisitor& visit);
template <typename T>
void visit_tensors(std::vector<T>& values, const TensorVisitor& visit);
template <typename... T>
void visit_tensors(std::tuple<T...>& values, const TensorVisitor& visit);

template <typename A, typename B>
void visit_tensors(std::pair<A, B>& values, const TensorVisitor& visit) {
  visit_tensors(values.first, visit);
  visit_tensors(values.second, visit);
}

template <typename T>
void visit_tensors(std::optional<T>& value, const TensorVisitor& visit) {
  if (value) visit_tensors(*value, visit);
}

template <typename T>
void visit_tensors(std::vector<T>& values, const TensorVisitor& visit) {
  for (T& value : values) visit_tensors(value, visit);
}

template <typename... T>
void visit_tensors(std::tuple<T...>& values, const TensorVisitor& visit) {
  std::apply([&](auto&... value) { (visit_tensors(value, visit), ...); }, values);
}

template <typename T>
concept HoldsTensors = requires(T& value, const TensorVisitor& visit) {
  visit_tensors(value, visit);
};

class ModuleUnit;

// What does not depend on the wrapped module's class.
class Wrapper : public torch::nn::Module {
 public:
  Wrapper(const std::shared_ptr<Module>& module, std::shared_ptr<ModuleUnit> unit);

  const Unit& unit() const;

  // Runs a forward, or any other code that reads the module's parameters, while they are gathered.
  template <typename Body>
  auto run(const Body& body) {
    using Result = std::decay_t<decltype(body())>;
    static_assert(HoldsTensors<Result>, "isoshard must see a forward's results. Overload visit_tensors for this type.");
    enter();
    std::optional<Result> result;
    std::vector<at::Tensor> outputs;
    try {
      visit_tensors(result.emplace(body()), [&](at::Tensor& tensor) { outputs.push_back(tensor); });
    } catch (...) {
      unit().abandon_forward();
      throw;
    }
    outputs = leave(std::move(outputs));
    auto next = outputs.begin();
    visit_tensors(*result, [&](at::Tensor& tensor) { tensor = *next++; });
    return *std::move(result);
  }

 protected:
  template <typename T>
  decltype(auto) cast_input(T&& value) const {
    if constexpr (HoldsTensors<std::decay_t<T>>) {
      std::decay_t<T> copy = std::forward<T>(value);
      visit_tensors(copy, [&](at::Tensor& tensor) { tensor = cast_tensor(tensor); });
      return copy;
    } else {
      return std::forward<T>(value);
    }
  }

 private:
  void enter() const;
  std::vector<at::Tensor> leave(std::vector<at::Tensor> outputs) const;
  at::Tensor cast_tensor(const at::Tensor& tensor) const;

  std::shared_ptr<ModuleUnit> unit_;
};

template <typename Impl>
class Calling : public Wrapper {
 public:
  Calling(std::shared_ptr<Impl> module, std::shared_ptr<ModuleUnit> unit)
      : Wrapper(module, std::move(unit)), module_(std::move(module)) {}

  Impl& module() const { return *module_; }

  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    return run([&] { return module_->forward(cast_input(std::forward<Arguments>(arguments))...); });
  }

 private:
  std::shared_ptr<Impl> module_;
};

template <typename Impl, typename = void>
class WrappedImpl : public Calling<Impl> {
 public:
  using Calling<Impl>::Calling;
};

template <typename Impl, typename Method>
class CallingOne;

// `Sequential` reads a module's signature from its `forward`, which therefore must be no template.
template <typename Impl, typename Result, typename Owner, typename... Parameters, bool IsNoexcept>
class CallingOne<Impl, Result (Owner::*)(Parameters...) noexcept(IsNoexcept)> : public Calling<Impl> {
 public:
  using Calling<Impl>::Calling;
  Result forward(Parameters... values) { return Calling<Impl>::forward(std::forward<Parameters>(values)...); }
};

template <typename Impl, typename Result, typename Owner, typename... Parameters>
class CallingOne<Impl, Result (Owner::*)(Parameters...) const>
    : public CallingOne<Impl, Result (Owner::*)(Parameters...)> {
 public:
  using CallingOne<Impl, Result (Owner::*)(Parameters...)>::CallingOne;
};

template <typename Impl>
class WrappedImpl<Impl, std::void_t<decltype(&Impl::forward)>> : public CallingOne<Impl, decltype(&Impl::forward)> {
 public:
  using CallingOne<Impl, decltype(&Impl::forward)>::CallingOne;
};

// `Wrapped<BlockImpl>` is to a wrapped `Block` what `Block` is to a `BlockImpl`.
template <typename Impl>
class Wrapped : public torch::nn::ModuleHolder<WrappedImpl<Impl>> {
 public:
  using torch::nn::ModuleHolder<WrappedImpl<Impl>>::ModuleHolder;

  // Unlike `->forward`, this knows the default arguments of the module's own.
  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) {
    return this->get()->Calling<Impl>::forward(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace isoshard
