#include "isoshard/engine.h"

#include "engine/broadcast.h"
#include "engine/scheduler.h"
#include "transport/connect.h"

namespace isoshard {

Engine::Engine(const ProcessGroups& groups, const Settings& settings) {
  const internals::QuietScope quiet;
  scheduler_ = std::make_shared<Scheduler>(connect(groups, settings));
}

int Engine::rank() const { return scheduler_->coordinator().transport().rank(); }
int Engine::ranks() const { return scheduler_->coordinator().transport().ranks(); }
std::string Engine::transport() const { return scheduler_->coordinator().transport().name(); }

std::vector<std::string> Engine::share(const std::string& purpose, const std::string& message) const {
  return scheduler_->share(purpose, message);
}

void Engine::broadcast(const std::string& purpose, const std::vector<at::Tensor>& tensors) const {
  const Scheduler::Entry entry(*scheduler_);
  isoshard::broadcast(scheduler_->coordinator(), purpose, tensors);
}

}  // namespace isoshard
