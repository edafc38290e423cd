#include "isoshard/engine.h"

#include <ATen/ops/zeros.h>

#include "comm/network.h"
#include "comm/wire.h"
#include "device/sums.h"
#include "isoshard/error.h"
#include "schedule/scheduler.h"

namespace isoshard {
namespace {

std::unique_ptr<Network> connect_quietly(const ProcessGroups& groups, const Settings& settings) {
  const internals::QuietScope quiet;
  return connect(groups, settings);
}

std::string failure_on(int rank, const std::function<void()>& step) {
  const std::string failure = failure_of(step);
  return failure.empty() ? failure : c10::str("on rank ", rank, ", ", failure);
}

// What a rank says of its `Counts`.
struct CountsHeader {
  std::string kind;
  std::int64_t device_count = 0;

  bool operator==(const CountsHeader&) const = default;
  auto fields() { return std::tie(kind, device_count); }
};

}  // namespace

Engine::Engine(Scheduler& scheduler, std::unique_ptr<Network> network)
    : scheduler_(scheduler.shared_from_this()), mesh_(scheduler_->add_mesh(std::move(network))) {}

Engine Engine::over(std::unique_ptr<Network> network) { return {*std::make_shared<Scheduler>(), std::move(network)}; }
Engine::Engine(const ProcessGroups& groups, const Settings& settings)
    : Engine(over(connect_quietly(groups, settings))) {}

Engine Engine::on_mesh(std::unique_ptr<Network> network) const { return {*scheduler_, std::move(network)}; }
Engine Engine::on_mesh(const ProcessGroups& groups, const Settings& settings) const {
  return on_mesh(connect_quietly(groups, settings));
}

c10::Device Engine::device() const { return mesh_->network().device(); }
int Engine::rank() const { return mesh_->network().rank(); }
int Engine::ranks() const { return mesh_->network().ranks(); }
int Engine::ranks_per_host() const { return mesh_->network().ranks_per_host(); }
std::string Engine::transport() const { return mesh_->network().transport(); }
Traffic Engine::traffic() const { return mesh_->network().traffic(); }

std::vector<std::string> Engine::share(const std::string& purpose, const std::string& message) const {
  return messages_of(*scheduler_->share(mesh_, {.subject = purpose, .message = message}));
}

void Engine::together(const std::string& purpose, const std::function<void()>& step) const {
  const std::string failure = failure_on(rank(), step);
  scheduler_->share(mesh_, {.subject = purpose, .failure = failure.empty() ? "" : "in " + purpose + ", " + failure});
}

Counts Engine::add_up(const std::string& purpose, const std::function<Counts()>& count) const {
  Counts counts;
  Request request{.subject = purpose, .failure = failure_on(rank(), [&] { counts = count(); })};
  request.message = wire::encode(CountsHeader{counts.kind, counts.on_device.defined() ? counts.on_device.numel() : 0});
  Tally tally;
  std::vector<std::int64_t>& on_cpu = counts.takes_maximum ? tally.maxima : tally.sums;
  on_cpu = counts.on_cpu;
  const auto headers = scheduler_->share(mesh_, request, &tally)->map([](const Request& each) {
    return wire::decode<CountsHeader>(each.message);
  });
  counts.on_cpu = on_cpu;
  if (const auto* other =
          headers.find([&](const CountsHeader& header) { return header.kind != headers.front().kind; })) {
    throw Error("ranks 0 and ", other->first, " gave ", counts.if_different, ". Pass the same on each.");
  }
  const auto* on_device = headers.find([](const CountsHeader& header) { return header.device_count > 0; });
  if (on_device == nullptr) return counts;
  const Mesh::Entry entry(*mesh_);
  mesh_->coordinator().carry_out(request, [&] {
    at::Tensor own = std::move(counts.on_device);
    if (!own.defined()) own = at::zeros({on_device->value.device_count}, at::TensorOptions(at::kLong).device(device()));
    // It is reduced in place, and the caller may have kept it.
    if (own.use_count() > 1 || own.storage().use_count() > 1) own = own.clone();
    const Reduction reduction = counts.takes_maximum ? Reduction::Maximum : Reduction::Sum;
    counts.on_device = mesh_->network().world().all_reduce(own, reduction).wait().bytes;
  });
  return counts;
}

double Engine::exact_sum(const std::string& purpose, const std::function<std::vector<at::Tensor>()>& terms) const {
  TensorSum sum;
  sum.add(add_up(purpose, [&] {
    TensorSum own;
    own.add(terms());
    return own.counts(device());
  }));
  return sum.total().value();
}

}  // namespace isoshard
