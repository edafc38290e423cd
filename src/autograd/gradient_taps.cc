#include "autograd/gradient_taps.h"

#include <algorithm>
#include <utility>

#include "device/fold.h"
#include "device/formats.h"
#include "device/side_stream.h"
#include "isoshard/error.h"

namespace isoshard {

// Autograd may have given the same tensor to another node, so only one that nothing else holds is changed in place.
at::Tensor add_widened(const at::Tensor& total, const at::Tensor& term) {
  if (!total.defined() || !term.defined()) return total.defined() ? total : term;
  const at::ScalarType wide = widened(c10::promoteTypes(total.scalar_type(), term.scalar_type()));
  const bool is_ours = total.use_count() == 1 && total.storage().use_count() == 1 && total.is_contiguous();
  return total.to(wide, /*non_blocking=*/false, /*copy=*/!is_ours).add_(term);
}

void LocalGradient::add(Source source, const at::Tensor& gradient) {
  if (gradient.requires_grad()) history_.push_back(gradient);
  at::Tensor plain = gradient.requires_grad() ? gradient.detach() : gradient;
  if (plain.layout() != at::kStrided) plain = plain.to_dense();
  if (plain.is_conj() || plain.is_neg() || plain._is_zerotensor()) plain = plain.clone();
  at::Tensor& part = parts_.at(static_cast<std::size_t>(source));
  part = add_widened(part, plain);
}

bool LocalGradient::is_empty() const { return std::ranges::none_of(parts_, std::mem_fn(&at::Tensor::defined)); }

bool LocalGradient::is_from_lookups_alone() const {
  return parts_[0].defined() && !parts_[1].defined() && !parts_[2].defined();
}

at::Tensor LocalGradient::take() {
  at::Tensor total;
  for (at::Tensor& part : parts_) total = add_widened(total, std::exchange(part, {}));
  return total;
}

void GradientTaps::tap(const at::Tensor& parameter, const at::Tensor& copy) {
  const std::weak_ptr<GradientTaps> weak = weak_from_this();
  if (copy.defined() && (!copy_.node || !internals::has_accumulator(copy, *copy_.node))) {
    sink_.reset();
    copy_.node = internals::replace_accumulator(copy, [weak, name = setting_.name](const at::Tensor& gradient) {
      if (const auto self = weak.lock()) return self->route_from_copy(gradient);
      throw Error("the gradient of '", name, "' arrived after its unit's parameters had been replaced or cast. ",
                  "Change them between steps, not between a forward and its backward.");
    });
  }
  if (!parameter.defined()) return;
  if (internals::NodeRef node = internals::accumulator_of(parameter); node != parameter_.node) {
    if (!copy_.node) sink_.reset();
    internals::divert_gradient(*node, [weak](const at::Tensor& gradient) {
      const auto self = weak.lock();
      return self && self->take_from_parameter(gradient);
    });
    parameter_.node = std::move(node);
    parameter_shape_ = parameter.sizes().vec();
    parameter_device_ = parameter.device();
  }
  if (copy_.node) internals::pass_on_to(*copy_.node, parameter);
}

void GradientTaps::let_go_of_parameter() {
  parameter_ = {};
  if (copy_.node) internals::pass_on_to(*copy_.node, {});
}

void GradientTaps::follow_current_stream() {
  if (setting_.compute_device.is_cpu()) return;
  const c10::Stream stream = current_stream(setting_.compute_device);
  for (internals::Node* node :
       {copy_.node.get(), parameter_.node.get(), sink_.defined() ? &internals::node_of(sink_) : nullptr}) {
    if (node != nullptr) internals::move_to_stream(*node, stream);
  }
}

at::Tensor GradientTaps::lookup_sink(const at::Tensor& leaf, at::ScalarType dtype) {
  if (!sink_.defined()) {
    sink_ = internals::make_sink(leaf, dtype);
    internals::divert_gradient(internals::node_of(sink_), [weak = weak_from_this()](const at::Tensor& gradient) {
      const auto self = weak.lock();
      return self && self->take_from_lookups(gradient);
    });
  }
  return sink_;
}

bool GradientTaps::awaits_gradient(const internals::GraphTask& task) const {
  const auto awaits = [&](const Tap& tap) {
    return tap.node && tap.fired_in != task.id() && task.will_run(tap.node.get());
  };
  return awaits(copy_) || awaits(parameter_);
}

GradientTaps::Outlook GradientTaps::outlook(const internals::GraphTask& task,
                                            const internals::GraphTask::Feeds& feeds) const {
  Outlook outlook;
  internals::Node* const sink = sink_.defined() ? &internals::node_of(sink_) : nullptr;
  for (internals::Node* node : {sink, copy_.node.get(), parameter_.node.get()}) {
    outlook.ways <<= 3;
    if (node == nullptr || !task.will_run(node)) continue;
    const auto feed = feeds.find(node);
    outlook.ways |= 1 | (internals::is_gradient_watched(*node) ? 2 : 0) | (feed != feeds.end() ? 4 : 0);
    if (feed == feeds.end()) continue;
    outlook.last_to_run = std::min(outlook.last_to_run, feed->second.last_to_run);
    if (node == sink) outlook.lookup_rows = feed->second.lookup_rows.value_or(0);
  }
  return outlook;
}

bool GradientTaps::passes_on() const { return parameter_.node && internals::is_gradient_watched(*parameter_.node); }

bool GradientTaps::take_from_lookups(const at::Tensor& gradient) {
  if (!first().node || internals::is_gradient_watched(*first().node)) return false;
  if (passes_on()) {
    passing_lookups_ = gradient;
    lookups_passed_in_ = internals::backward_id();
  } else {
    deliver(LocalGradient::Source::Lookups, gradient);
  }
  return true;
}

at::Tensor GradientTaps::route_from_copy(const at::Tensor& gradient) {
  const int backward = internals::backward_id();
  at::Tensor total = std::exchange(passing_lookups_, {});
  if (!passes_on()) {
    deliver(LocalGradient::Source::Gathered, gradient);
    copy_.fired_in = backward;
    return {};
  }
  if (!total.defined() || lookups_passed_in_ != backward) {
    total = gradient;
  } else if (gradient.defined()) {
    total = total.add(gradient);
  }
  if (total.defined() && total.sizes() != at::IntArrayRef(parameter_shape_)) {
    throw Error("a hook or autograd::grad asks for the gradient of the shard of '", setting_.name,
                "', and a rank computes that of the whole. Use the module's own member for it.");
  }
  copy_.fired_in = copy_passed_in_ = backward;
  // An offloaded parameter's gradient visits the CPU.
  return total.defined() ? total.to(parameter_device_) : total;
}

bool GradientTaps::take_from_parameter(const at::Tensor& gradient) {
  const int backward = internals::backward_id();
  // What reaches a shard directly, as from a penalty on it, is the gradient of all ranks. Autograd may store it.
  const bool is_local = setting_.is_replicated || copy_passed_in_ == backward;
  if (is_local && gradient.defined()) {
    deliver(LocalGradient::Source::Stored, gradient.to(setting_.compute_device));
  } else if (!copy_.node) {
    deliver(LocalGradient::Source::Stored, gradient);
  }
  parameter_.fired_in = backward;
  return is_local;
}

void GradientTaps::deliver(LocalGradient::Source source, const at::Tensor& gradient) {
  setting_.gate([&] { receive(source, gradient); });
}

void GradientTaps::receive(LocalGradient::Source source, const at::Tensor& gradient) {
  if (!gradient.defined() || is_frozen_) return;
  const at::Tensor plain =
      setting_.unwraps_plain_gradients || is_subclass(gradient) ? setting_.unwrap(gradient) : gradient;
  if (is_subclass(plain)) {
    throw Error("the gradient of '", setting_.name, "' is a tensor subclass. Make its backward return a plain tensor.");
  }
  if (has_post_hooks()) for_post_hooks_ = gradient;
  gradient_.add(source, plain);
}

bool GradientTaps::has_post_hooks() const {
  return (copy_.node && internals::has_post_hooks(*copy_.node)) ||
         (parameter_.node && internals::has_post_hooks(*parameter_.node));
}

void GradientTaps::announce_gradient() {
  if (!std::exchange(is_exchanged_, false)) return;
  const at::Tensor gradient = std::exchange(for_post_hooks_, {});
  for (const internals::NodeRef& node : {copy_.node, parameter_.node}) {
    if (node) internals::run_post_hooks(*node, gradient);
  }
}

}  // namespace isoshard
