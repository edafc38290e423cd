// Moves bytes between CPU ranks over one socket for each pair, straight from and into the caller's memory.
//
// Nothing frames a transfer, so two ranks must start theirs in the same order.
//
// Threading: one caller at a time. A thread of its own goes on with whatever the sockets could not take at once. That
// thread never frees a tensor, which could need the GIL while the interpreter is ending.
#pragma once

#include <sys/uio.h>

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "comm/descriptor.h"
#include "comm/work.h"
#include "isoshard/settings.h"

namespace isoshard::tcp {

// What one transfer has for one peer.
struct Message {
  int peer = 0;
  std::vector<iovec> sent;
  std::vector<iovec> received;
};

class Transfers : public std::enable_shared_from_this<Transfers> {
 public:
  Transfers(std::map<int, Descriptor>&& sockets, const Settings& settings);
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // The messages lie in `result` and `sources`, which are held until the transfer has ended.
  Work start(std::vector<Message> messages, Arrival result, std::vector<at::Tensor> sources);

  // Ends every wait on these sockets, here and on the other ranks.
  void hang_up() noexcept;

 private:
  struct Transfer {
    int unfinished = 0;  // Of its streams.
    Arrival result;
    std::vector<at::Tensor> sources;
    char sent_filling = 0;
    char received_filling = 0;
  };

  struct Stream {
    Transfer* transfer;
    std::vector<iovec> pieces;
    std::size_t next = 0;
  };

  struct Peer {
    Descriptor socket;
    std::deque<Stream> outgoing;
    std::deque<Stream> incoming;
  };

  Arrival wait(const std::shared_ptr<Transfer>& transfer);
  void run();
  // Both need the lock, and go on until the socket would block.
  void move_bytes(Peer& peer);
  bool move_some(const Descriptor& socket, std::deque<Stream>& streams, bool sends);

  std::chrono::milliseconds timeout_;
  std::function<void()> check_interrupt_;
  Descriptor events_;
  Descriptor stop_;
  pid_t process_;

  std::mutex mutex_;
  std::unique_ptr<std::condition_variable> has_ended_ = std::make_unique<std::condition_variable>();
  std::map<int, Peer> peers_;
  std::list<std::shared_ptr<Transfer>> running_;
  std::string failure_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace isoshard::tcp
