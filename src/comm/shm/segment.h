// Memory that the ranks of one host share. It has no name, so nothing outlives the last process that holds it.
#pragma once

#include <cstdint>
#include <string>

#include "comm/descriptor.h"

namespace isoshard::shm {

inline std::int64_t page_bytes() { return ::sysconf(_SC_PAGESIZE); }

class Segment {
 public:
  static Descriptor create_file();

  // Maps the file, and marks `rank` as present for as long as this object and its process live.
  Segment(Descriptor file, int rank);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  char* data() const;

  // The same memory, until this process writes to a page of it: that page is then its own.
  char* private_data() const { return private_data_; }

  // Makes these whole pages of `private_data` show the shared memory again.
  void forget_private_writes(std::int64_t offset, std::int64_t bytes) const noexcept;

  // Backs the first `bytes` with memory, so that a shortage is an error here and not a SIGBUS later.
  void reserve(std::int64_t bytes);

  // Every rank forgets what lies past `bytes`. One of them also hands it back to the system.
  void shrink(std::int64_t bytes, bool hand_back);

  bool is_present(int other_rank) const;

 private:
  bool may_have_private_pages(const char* first, std::int64_t bytes) const;

  Descriptor file_;
  Descriptor page_map_;
  std::int64_t capacity_;
  std::int64_t reserved_ = 0;
  char* data_ = nullptr;
  char* private_data_ = nullptr;
};

// These two pass a segment's file to other processes of the same user, over a Unix socket that has no file.
// Reaching that socket is also the proof that two ranks can share memory: a shared host name is not.
class DescriptorSender {
 public:
  explicit DescriptorSender(int receivers);

  const std::string& address() const { return address_; }

  // Serves receivers that have already connected, so it never blocks.
  void send(const Descriptor& descriptor);

 private:
  std::string address_;
  Descriptor socket_;
};

class DescriptorReceiver {
 public:
  explicit DescriptorReceiver(const std::string& address);

  // Call it once the sender has sent, so that it never blocks.
  Descriptor receive();

 private:
  Descriptor socket_;
};

}  // namespace isoshard::shm
