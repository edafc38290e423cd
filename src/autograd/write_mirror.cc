#include "autograd/write_mirror.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "autograd/torch_internals.h"
#include "device/bytes.h"

namespace isoshard {
namespace {

using namespace std::string_view_literals;

// Each works element by element, so a rank's own rows are all of the twin that it needs.
constexpr std::array kUpdates{"aten::mul_"sv,     "aten::div_"sv,       "aten::add_"sv,       "aten::sub_"sv,
                              "aten::addcmul_"sv, "aten::addcdiv_"sv,   "aten::lerp_"sv,      "aten::zero_"sv,
                              "aten::clamp_"sv,   "aten::clamp_min_"sv, "aten::clamp_max_"sv, "aten::neg_"sv,
                              "aten::abs_"sv,     "aten::tril_"sv,      "aten::triu_"sv};
// A tensor that these put in may have been computed from the rounded copy. Only zeros are sure to have lost nothing.
constexpr std::array kOverwrites{"aten::fill_"sv, "aten::masked_fill_"sv, "aten::index_fill_"sv, "aten::copy_"sv,
                                 "aten::index_put_"sv};

bool is_among(const auto& names, std::string_view name) { return std::ranges::find(names, name) != names.end(); }

bool holds_numbers(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         (value.toTensor().is_floating_point() || value.toTensor().is_complex());
}

// Operators call others, and so does the mirror itself.
thread_local bool is_in_write = false;

}  // namespace

struct WriteMirror::Listener {
  struct Write : at::ObserverContext {
    WriteMirror* repeated_by = nullptr;
    std::int64_t writes_before = 0;
  };

  // Never destroyed: operators may run until the process ends.
  static Listener& get() {
    static auto* const listener = new Listener();
    return *listener;
  }

  static WriteMirror* mirror_of(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().has_storage()) return nullptr;
    const std::lock_guard lock(get().mutex);
    const auto found = get().mirrors.find(value.toTensor().storage().unsafeGetStorageImpl());
    return found == get().mirrors.end() ? nullptr : found->second;
  }

  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
    const std::string_view name = call.name();
    if (is_in_write || !name.ends_with('_') || name == "aten::requires_grad_") return {};
    WriteMirror* const mirror = call.inputs().empty() ? nullptr : mirror_of(call.inputs().front());
    // Autograd is about to refuse the second kind.
    if (mirror == nullptr || (at::GradMode::is_enabled() && call.inputs().front().toTensor().requires_grad()))
      return {};
    auto write = std::make_unique<Write>();
    write->writes_before = mirror->count_writes_();
    is_in_write = true;
    try {
      if (repeat(*mirror, call)) write->repeated_by = mirror;
    } catch (const std::exception&) {
      write->repeated_by = nullptr;  // The real operator will throw too, or its write will be refused.
    }
    if (write->repeated_by == nullptr) mirror->result_.missed_any = true;
    return write;
  }

  static void after(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
    if (context == nullptr) return;
    is_in_write = false;
    const auto& write = static_cast<const Write&>(*context);
    if (WriteMirror* const mirror = write.repeated_by)
      mirror->result_.writes += mirror->count_writes_() - write.writes_before;
  }

  static bool repeat(WriteMirror& mirror, const at::RecordFunction& call) {
    const internals::QuietScope quiet;
    const at::Tensor& written = call.inputs().front().toTensor();
    const auto is_nonzero = [](const c10::IValue& v) { return holds_numbers(v) && v.toTensor().any().item<bool>(); };
    torch::jit::Stack stack(call.inputs().begin(), call.inputs().end());
    const bool is_exact = is_among(kUpdates, call.name()) || (is_among(kOverwrites, call.name()) &&
                                                              std::none_of(stack.begin() + 1, stack.end(), is_nonzero));
    if (written.scalar_type() != mirror.dtype_ || !is_exact) return false;
    const at::Tensor twin = mirror.result_.twin.defined() ? mirror.result_.twin : mirror.make_twin_();
    for (c10::IValue& operand : stack) {
      if (!holds_numbers(operand) || operand.toTensor().scalar_type() != mirror.dtype_) continue;
      const at::Tensor given = operand.toTensor();
      operand = is_same_view(given, written) ? twin.as_strided(given.sizes(), given.strides(), given.storage_offset())
                                             : given.to(twin.scalar_type());
    }
    c10::Dispatcher::singleton().findOp(call.operator_name().value()).value().callBoxed(stack);
    mirror.result_.twin = twin;
    return true;
  }

  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, WriteMirror*> mirrors;
  at::CallbackHandle handle = 0;
};

WriteMirror::WriteMirror(const at::Tensor& copy, std::function<at::Tensor()> make_twin,
                         std::function<std::int64_t()> count_writes)
    : storage_(copy.storage().unsafeGetStorageImpl()),
      dtype_(copy.scalar_type()),
      make_twin_(std::move(make_twin)),
      count_writes_(std::move(count_writes)) {
  Listener& listener = Listener::get();
  const std::lock_guard lock(listener.mutex);
  if (listener.mirrors.empty()) {
    listener.handle = at::addGlobalCallback(at::RecordFunctionCallback(&Listener::before, &Listener::after)
                                                .needsInputs(true)
                                                .scopes({at::RecordScope::FUNCTION}));
  }
  listener.mirrors[storage_] = this;
}

WriteMirror::~WriteMirror() {
  Listener& listener = Listener::get();
  const std::lock_guard lock(listener.mutex);
  listener.mirrors.erase(storage_);
  if (listener.mirrors.empty()) at::removeCallback(listener.handle);
}

}  // namespace isoshard
