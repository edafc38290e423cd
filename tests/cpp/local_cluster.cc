#include "local_cluster.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "comm/butterfly.h"
#include "comm/collectives.h"
#include "device/bytes.h"

namespace isoshard {

// One collective, as far as its ranks have started it.
struct LocalCollective {
  struct Post {
    at::Tensor input;
    SplitsRef splits;
  };
  std::vector<Post> posts;
  std::size_t posted = 0;
  std::condition_variable is_full;
};

class LocalCluster::Hub {
 public:
  explicit Hub(int ranks) : mail_has_come(ranks) {}

  // `is_met` runs under the lock.
  void wait(std::condition_variable& signal, const Settings& settings, const std::function<bool()>& is_met) {
    const auto deadline = std::chrono::steady_clock::now() + settings.timeout.value_or(kDefaultTimeout);
    while (true) {
      std::unique_lock lock(mutex);
      if (signal.wait_for(lock, std::chrono::milliseconds(100), is_met)) return;
      lock.unlock();
      if (has_failed) throw CommunicationFailure("another rank has given up");
      if (std::chrono::steady_clock::now() > deadline) throw CommunicationFailure("a rank did not answer in time");
      settings.check_interrupt();
    }
  }

  std::mutex mutex;
  std::atomic<bool> has_failed = false;
  std::map<std::pair<int, int>, std::deque<std::string>> mail;  // By receiver and sender.
  std::vector<std::condition_variable> mail_has_come;
  std::map<Members, int> group_numbers;
  std::map<std::pair<int, std::int64_t>, std::shared_ptr<LocalCollective>> collectives;  // By group and call.
  std::map<std::string, std::int64_t> counters;
  int widest_collective = 0;
  std::atomic<std::int64_t> bytes_between_hosts = 0;
  std::uint64_t highest_flag = 0;
};

namespace {

// What one rank's links and collectives share.
struct LocalRank {
  std::shared_ptr<LocalCluster::Hub> hub;
  int rank;
  int ranks_per_host;
  Settings settings;
  std::chrono::microseconds longest_delay;
  std::minstd_rand delays;
  std::map<int, std::int64_t> calls;  // By group.

  void delay_at_random() {
    if (delays() % 4 == 0) std::this_thread::sleep_for(longest_delay * (delays() % 101) / 100);
  }
};

class LocalLinks final : public Links {
 public:
  explicit LocalLinks(std::shared_ptr<LocalRank> own) : own_(std::move(own)) {}

  void send(int peer, const std::string& message) override {
    own_->delay_at_random();
    const std::lock_guard lock(own_->hub->mutex);
    own_->hub->mail[{peer, own_->rank}].push_back(message);
    own_->hub->mail_has_come[peer].notify_one();
  }

  std::string receive(int peer) override {
    std::string message;
    own_->hub->wait(own_->hub->mail_has_come[own_->rank], own_->settings, [&] {
      std::deque<std::string>& box = own_->hub->mail[{own_->rank, peer}];
      if (box.empty()) return false;
      message = std::move(box.front());
      box.pop_front();
      return true;
    });
    return message;
  }

  void raise_flag(std::uint64_t flag) override {
    const std::lock_guard lock(own_->hub->mutex);
    own_->hub->highest_flag = std::max(own_->hub->highest_flag, flag);
  }

  std::uint64_t highest_flag() override {
    const std::lock_guard lock(own_->hub->mutex);
    return own_->hub->highest_flag;
  }

  std::string give_up(bool /*is_own_fault*/) noexcept override {
    own_->hub->has_failed = true;
    return {};
  }

 private:
  std::shared_ptr<LocalRank> own_;
};

class LocalCollectives final : public Collectives {
 public:
  LocalCollectives(std::shared_ptr<LocalRank> own, const Members& members)
      : own_(std::move(own)),
        members_(members),
        ranks_(members.size()),
        place_(std::find(members.begin(), members.end(), own_->rank) - members.begin()) {
    const std::lock_guard lock(own_->hub->mutex);
    group_ = own_->hub->group_numbers.try_emplace(members, own_->hub->group_numbers.size()).first->second;
  }

  Work all_gather(const at::Tensor& output, const at::Tensor& input) override {
    return start(output, {input.clone()}, [output](std::int64_t sender, const LocalCollective::Post& post) {
      output.narrow(0, sender * post.input.numel(), post.input.numel()).copy_(post.input);
    });
  }

  Work all_to_all(const at::Tensor& output, const at::Tensor& input, const SplitsRef& splits) override {
    for (std::size_t peer = 0; peer < ranks_; ++peer) {
      const bool is_elsewhere = members_[peer] / own_->ranks_per_host != own_->rank / own_->ranks_per_host;
      if (is_elsewhere) own_->hub->bytes_between_hosts += splits->sent[peer];
    }
    return start(output, {input, splits}, [=, place = place_](std::int64_t sender, const LocalCollective::Post& post) {
      const std::int64_t bytes = splits->received[sender];
      if (!post.splits || post.splits->sent[place] != bytes) throw CommunicationFailure("ranks' collectives differ");
      if (bytes == 0) return;
      std::memcpy(output.mutable_data_ptr<std::uint8_t>() + splits->received_starts[sender],
                  post.input.const_data_ptr<std::uint8_t>() + post.splits->sent_starts[place], bytes);
    });
  }

  Work broadcast(const at::Tensor& buffer) override {
    return start(buffer, {place_ == 0 ? buffer.clone() : at::Tensor()},
                 [buffer](std::int64_t sender, const LocalCollective::Post& post) {
                   if (sender == 0) buffer.copy_(post.input);
                 });
  }

  Work reduce_scatter(const at::Tensor& output, const at::Tensor& input) override {
    return start(output, {input}, [output, place = place_](std::int64_t sender, const LocalCollective::Post& post) {
      const at::Tensor part = post.input.narrow(0, place * output.numel(), output.numel());
      sender == 0 ? output.copy_(part) : output.add_(part);
    });
  }

  Work all_reduce(const at::Tensor& values, Reduction reduction) override {
    return start(values, {values.clone()}, [=](std::int64_t sender, const LocalCollective::Post& post) {
      if (sender == 0) return values.copy_(post.input);
      return values.copy_(reduction == Reduction::Sum ? values.add(post.input) : values.maximum(post.input));
    });
  }

  std::shared_ptr<Collectives> subgroup(const Members& members) override {
    return std::make_shared<LocalCollectives>(own_, members);
  }

  void give_up() noexcept override { own_->hub->has_failed = true; }

 private:
  using Take = std::function<void(std::int64_t sender, const LocalCollective::Post&)>;

  Work start(const at::Tensor& output, LocalCollective::Post post, Take take) {
    own_->delay_at_random();
    LocalCluster::Hub& hub = *own_->hub;
    const std::lock_guard lock(hub.mutex);
    const auto entry =
        hub.collectives.try_emplace({group_, own_->calls[group_]++}, std::make_shared<LocalCollective>()).first;
    const std::shared_ptr<LocalCollective> collective = entry->second;
    collective->posts.resize(ranks_);
    collective->posts[place_] = std::move(post);
    hub.widest_collective = std::max(hub.widest_collective, static_cast<int>(ranks_));
    const auto is_full = [collective] { return collective->posted == collective->posts.size(); };
    if (++collective->posted == ranks_) {
      hub.collectives.erase(entry);
      collective->is_full.notify_all();
    }
    const auto poll = [own = own_, is_full] {
      const std::lock_guard polling(own->hub->mutex);
      return is_full();
    };
    return {poll, [own = own_, collective, is_full, output, take = std::move(take)] {
              own->hub->wait(collective->is_full, own->settings, is_full);
              for (std::int64_t sender = 0; const LocalCollective::Post& each : collective->posts) take(sender++, each);
              return Arrival{output};
            }};
  }

  std::shared_ptr<LocalRank> own_;
  Members members_;
  std::size_t ranks_;
  std::int64_t place_;
  int group_ = 0;
};

}  // namespace

LocalCluster::LocalCluster(Options options)
    : options_(std::move(options)), hub_(std::make_shared<Hub>(options_.ranks)) {}

std::unique_ptr<Network> LocalCluster::connect(int rank) const {
  const int ranks = options_.ranks;
  Network::Parts parts = begin_network(Medium::ProcessGroup, options_.settings, c10::kCPU);
  const auto own =
      std::make_shared<LocalRank>(LocalRank{hub_, rank, options_.ranks_per_host, parts.settings, options_.longest_delay,
                                            std::minstd_rand(options_.seed * ranks + rank + 1)});
  Members all(ranks);
  std::iota(all.begin(), all.end(), 0);
  parts.ranks_per_host = ranks <= options_.ranks_per_host ? ranks : std::gcd(ranks, options_.ranks_per_host);
  parts.control = make_butterfly(rank, ranks, std::make_unique<LocalLinks>(own));
  parts.world =
      make_communicator_over(std::make_shared<LocalCollectives>(own, all), rank, ranks, parts.meter, parts.settings);
  const auto add = [hub = hub_](const std::string& key, std::int64_t amount) {
    const std::lock_guard lock(hub->mutex);
    return hub->counters[key] += amount;
  };
  parts.roll_call = RollCall(add, ranks, /*token=*/0);
  return std::make_unique<Network>(std::move(parts));
}

std::int64_t LocalCluster::bytes_between_hosts() const { return hub_->bytes_between_hosts; }

int LocalCluster::widest_collective() const {
  const std::lock_guard lock(hub_->mutex);
  return hub_->widest_collective;
}

}  // namespace isoshard
