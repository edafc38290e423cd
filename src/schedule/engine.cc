#include "isoshard/engine.h"

#include "comm/connect.h"
#include "device/bytes.h"
#include "isoshard/error.h"
#include "schedule/broadcast.h"
#include "schedule/scheduler.h"

namespace isoshard {

Engine::Engine(const ProcessGroups& groups, const Settings& settings) {
  const internals::QuietScope quiet;
  scheduler_ = std::make_shared<Scheduler>(connect(groups, settings));
}

int Engine::rank() const { return scheduler_->coordinator().transport().rank(); }
int Engine::ranks() const { return scheduler_->coordinator().transport().ranks(); }
std::string Engine::transport() const { return scheduler_->coordinator().transport().name(); }

Traffic Engine::traffic() const { return scheduler_->coordinator().traffic(); }

std::vector<std::string> Engine::share(const std::string& purpose, const std::string& message) const {
  return scheduler_->share(purpose, message);
}

void Engine::broadcast(const std::string& purpose, const std::vector<at::Tensor>& tensors) const {
  const Scheduler::Entry entry(*scheduler_);
  entry.require_idle_engine(purpose);
  isoshard::broadcast(scheduler_->coordinator(), purpose, tensors);
}

at::Tensor Engine::gather(const at::Tensor& rows, at::IntArrayRef shape, int shards) const {
  const Scheduler::Entry entry(*scheduler_);
  Coordinator& coordinator = scheduler_->coordinator();
  const Layout layout({extent_of(shape, rows.scalar_type())}, shards);
  const bool fits = static_cast<std::int64_t>(rows.nbytes()) == layout.piece_in_whole(0, rank() % shards).size;
  const Request request{.purpose = Purpose::Share, .subject = "the gathering of a whole tensor"};
  coordinator.agree_on({{"A tensor to be gathered is", c10::str(dtype_name(rows.scalar_type()), shape)},
                        {"Its shard is", fits ? "cut as by torch.chunk" : "of another size"}},
                       request);
  if (!fits)
    throw Error("a tensor of shape ", rows.sizes(), " is no shard of ", shape, ". Pass one that is cut alike.");
  at::Tensor whole;
  coordinator.carry_out(request, [&] {
    const auto write = [&](std::size_t /*parameter*/, int /*owner*/, const at::Tensor& bytes) {
      cast_into(rows, view_flat(bytes, rows.scalar_type()));
    };
    const at::Tensor bytes = coordinator.transport().gather(layout, rows.device(), write)().front();
    whole = view_bytes(bytes, layout.in_whole(0), rows.scalar_type()).view(shape).clone();
  });
  return whole;
}

}  // namespace isoshard
