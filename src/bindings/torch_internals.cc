// What the Python side needs of torch's internals, and cannot reach from Python.
#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include <array>
#include <set>
#include <string>

#include "bindings.h"
#include "isoshard/error.h"

namespace isoshard::bindings {
namespace {

constexpr c10::DispatchKey kFirstKeyOfSubclasses = c10::DispatchKey::PythonTLSSnapshot;

// Never destroyed: operators may run until the process ends.
py::object& adviser() {
  static auto* const function = new py::object();
  return *function;
}

py::object& dtensor_class() {
  static auto* const type = new py::object();
  return *type;
}

bool writes_to_list(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.arguments().empty() ? nullptr : schema.arguments().front().alias_info();
  return alias != nullptr && alias->isWrite() && schema.arguments().front().type()->kind() == c10::TypeKind::ListType;
}

// The `foreach` and fused operators move version counters in their kernels, which a DTensor never reaches.
void count_writes_to_lists(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const c10::IValue& first = stack[stack.size() - op.schema().arguments().size()];
  if (!first.isTensorList()) return;
  const py::gil_scoped_acquire gil;
  for (const c10::IValue& element : first.toListRef()) {
    const at::Tensor& tensor = element.toTensor();
    if (!tensor.is_inference() && py::type::of(py::cast(tensor)).is(dtensor_class())) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
}

// The rows that `tensor` holds, if it is a DTensor that is cut like `shard`.
std::optional<at::Tensor> rows_cut_like(const at::Tensor& tensor, const py::handle& shard) {
  static auto* const names = new std::array<py::str, 4>{"_spec", "_local_tensor", "mesh", "placements"};
  const auto& [spec, local, mesh, placements] = *names;
  const py::object object = py::cast(tensor);
  if (!py::type::of(object).is(dtensor_class())) return {};
  const py::object ours = object.attr(spec);
  const py::object theirs = shard.attr(spec);
  const bool is_alike = ours.is(theirs) ||
                        (ours.attr(mesh).is(theirs.attr(mesh)) && ours.attr(placements).equal(theirs.attr(placements)));
  at::Tensor rows = object.attr(local).cast<at::Tensor>();
  return is_alike && !rows.key_set().has(c10::DispatchKey::Python) ? std::optional(std::move(rows)) : std::nullopt;
}

// Fused Adam works element by element, and DTensor takes longer to find that out for each tensor than the update of a
// small model does. So if all are cut like our shards, this puts their rows in their places, and returns true.
bool unwrap_for_fused_adam(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  constexpr std::size_t kListsOfShards = 5;
  const std::string& name = op.operator_name().name;
  if ((name != "aten::_fused_adamw_" && name != "aten::_fused_adam_") ||
      c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    return false;
  }
  const auto arguments = stack.end() - std::ssize(op.schema().arguments());
  const auto is_subclass = [](const c10::IValue& v) {
    return v.isTensor() && v.toTensor().key_set().has(c10::DispatchKey::Python);
  };
  const c10::ArrayRef<c10::IValue> steps = arguments[kListsOfShards].toListRef();
  if (std::any_of(arguments, stack.end(), is_subclass) || std::ranges::any_of(steps, is_subclass)) return false;
  const py::gil_scoped_acquire gil;
  const c10::ArrayRef<c10::IValue> shards = arguments->toListRef();
  std::array<std::vector<at::Tensor>, kListsOfShards> lists;
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const py::object shard = py::cast(shards[index].toTensor());
    if (!py::hasattr(shard, "_isoshard_shard")) return false;
    for (std::ptrdiff_t list = 0; list < std::ssize(lists); ++list) {
      const c10::ArrayRef<c10::IValue> tensors = arguments[list].toListRef();
      if (tensors.empty()) continue;
      const auto rows =
          tensors.size() == shards.size() ? rows_cut_like(tensors[index].toTensor(), shard) : std::nullopt;
      if (!rows) return false;
      lists.at(list).push_back(*rows);
    }
  }
  std::copy(lists.begin(), lists.end(), arguments);
  return true;
}

// What torch's own fallback for that key does, between a look at what is written and a look at any error.
void run_watched(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (writes_to_list(op.schema())) count_writes_to_lists(op, *stack);
  if (unwrap_for_fused_adam(op, *stack)) return op.callBoxed(stack);
  try {
    const at::impl::MaybeSetTLSOnEntryGuard guard;
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFirstKeyOfSubclasses), stack);
  } catch (const std::exception& error) {
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    const std::string text = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
    const py::gil_scoped_acquire gil;
    const py::error_scope pending;
    const py::object advice = adviser()(py::bytes(text));
    if (advice.is_none()) throw;
    throw Error("", advice.cast<std::string>());
  }
}

// DTensor dispatches in C++, where no Python hook runs. Only operators on tensor subclasses pass this key. It watches
// those that write to lists, and the `named` ones. Call it once.
void watch_dtensor_operators(py::object type, const std::set<std::string>& named, py::object advise) {
  dtensor_class() = std::move(type);
  adviser() = std::move(advise);
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kFirstKeyOfSubclasses, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(kFirstKeyOfSubclasses)) continue;
    if (!writes_to_list(op->schema()) && !named.contains(name.name)) continue;
    library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_watched>());
  }
}

// In-place operators on `alias` will move the version counter of `tensor`.
void share_version(const at::Tensor& alias, const at::Tensor& tensor) {
  if (alias.is_inference() || tensor.is_inference()) return;
  alias.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
}

}  // namespace

py::object local_of(const py::object& tensor) {
  static auto* const name = new py::str("_local_tensor");
  if (!THPVariable_Unpack(tensor.ptr()).key_set().has(c10::DispatchKey::Python)) return {};
  // A released copy would answer with its shard's.
  auto local = py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(tensor.ptr(), name->ptr()));
  if (!local) PyErr_Clear();
  return local && THPVariable_Check(local.ptr()) ? local : py::object();
}

bool has_own_grad_dtype(const at::Tensor& tensor) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && (meta->grad_dtype_.has_value() || meta->allow_grad_dtype_mismatch_);
}

at::Tensor distribute_like(const at::Tensor& local, const py::object& model) {
  static auto* const names = new std::array<py::str, 2>{"__new__", "_spec"};
  static const py::handle type = py::object(py::module_::import("torch.distributed.tensor").attr("DTensor")).release();
  if (!py::isinstance(model, type)) return local;
  return type.attr(names->at(0))(type, local, model.attr(names->at(1)), py::arg("requires_grad") = false)
      .cast<at::Tensor>();
}

py::object post_accumulate_hooks(const py::object& tensor) {
  PyObject* const hooks = reinterpret_cast<THPVariable*>(tensor.ptr())->post_accumulate_grad_hooks;
  return py::reinterpret_borrow<py::object>(hooks == nullptr ? Py_None : hooks);
}

std::pair<py::dict, py::dict> slots_of(const py::handle& module) {
  static auto* const names = new std::array<py::str, 2>{"_modules", "_parameters"};
  // A scripted module's are no dictionaries.
  const auto table = [&](const py::str& name) {
    const py::object found = module.attr(name);
    return py::isinstance<py::dict>(found) ? py::dict(found) : py::dict(found.attr("items")());
  };
  return {table(names->at(0)), table(names->at(1))};
}

void bind_torch_internals(py::module_& module) {
  module.def("post_accumulate_hooks", &post_accumulate_hooks);
  module.def("has_own_grad_dtype", &has_own_grad_dtype);
  module.def("watch_dtensor_operators", &watch_dtensor_operators);
  module.def("share_version", &share_version);
}

}  // namespace isoshard::bindings
