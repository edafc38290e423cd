#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace isoshard::shm {
namespace {

// A record lock belongs to one process: the kernel drops it when that process dies, and forked children, such
// as DataLoader workers, do not inherit it. An open socket would outlive a rank in its children.
struct flock presence_lock(int rank) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Descriptor Segment::create_file() {
  Descriptor file(checked(::memfd_create("isoshard", MFD_CLOEXEC), "create shared memory"));
  checked(::fchmod(file.number(), S_IRUSR | S_IWUSR), "protect shared memory");
  return file;
}

// The mapping is as large as the host's memory, so it never has to move. Only what is reserved costs anything.
Segment::Segment(Descriptor file, int rank)
    : file_(std::move(file)), capacity_(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE)) {
  struct flock lock = presence_lock(rank);
  checked(::fcntl(file_.number(), F_SETLK, &lock), "lock shared memory");
  void* data = ::mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_.number(), 0);
  checked(data == MAP_FAILED ? -1 : 0, "map shared memory");
  data_ = static_cast<char*>(data);
}

Segment::~Segment() { ::munmap(data_, capacity_); }

char* Segment::data() const { return data_; }

void Segment::reserve(std::int64_t bytes) {
  if (bytes <= reserved_) return;
  int error = ENOMEM;
  if (bytes <= capacity_) {
    do {
      error = ::posix_fallocate(file_.number(), reserved_, bytes - reserved_);
    } while (error == EINTR);
  }
  if (error != 0) throw std::system_error(error, std::generic_category(), "grow shared memory");
  reserved_ = bytes;
}

void Segment::shrink(std::int64_t bytes, bool hand_back) {
  if (bytes >= reserved_) return;
  if (hand_back) checked(::ftruncate(file_.number(), bytes), "shrink shared memory");
  reserved_ = bytes;
}

bool Segment::is_present(int other_rank) const {
  struct flock lock = presence_lock(other_rank);
  checked(::fcntl(file_.number(), F_GETLK, &lock), "look for a peer");
  return lock.l_type != F_UNLCK;
}

}  // namespace isoshard::shm
