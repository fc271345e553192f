// NCCL over Unix sockets. A call returns when its data has moved. Where real ranks would hang or mix up their data,
// because they are not in the same collective or one has gone, these fail and say so.
// nccl.h includes these, and they need headers that pip's packages lack.
#define __CUDA_BF16_H__
#define __CUDA_FP16_H__
#define __CUDA_FP8_H__
#include <fcntl.h>
#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <stdexcept>
#include <utility>

#include "cards.h"

struct ncclComm {
  int rank, size;
  std::vector<int> sockets;  // By peer.
  std::atomic<bool> is_aborted;
};

namespace {
constexpr int TIMEOUT_MS = 600'000, TICK_MS = 20;
constexpr size_t WIDTH[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // By ncclDataType_t.
using std::to_string;
using Label = std::array<char, 128>;
thread_local std::string last_error;

Label label(const std::string &text) {
  Label made{};
  text.copy(made.data(), made.size() - 1);
  return made;
}

// Sends and receives that progress together, in order for each peer.
class Transfers {
 public:
  void send(ncclComm *comm, int peer, const void *from, size_t bytes) { add(comm, peer, POLLOUT, from, bytes); }
  void receive(ncclComm *comm, int peer, void *to, size_t bytes) { add(comm, peer, POLLIN, to, bytes); }

  void finish() {
    for (int idle_ms = 0; !queues_.empty();) {
      std::vector<pollfd> waiting;
      for (auto &[key, queue] : queues_) {
        if (queue.front().comm->is_aborted) throw std::runtime_error("the communicator was aborted");
        waiting.push_back({key.first, key.second, 0});
      }
      idle_ms = poll(waiting.data(), waiting.size(), TICK_MS) ? 0 : idle_ms + TICK_MS;
      if (idle_ms > TIMEOUT_MS) throw std::runtime_error("a rank took no part in a collective");
      for (auto &ready : waiting)
        if (ready.revents) advance({ready.fd, ready.events});
    }
  }

 private:
  struct Piece {
    ncclComm *comm;
    int peer;
    char *at;
    size_t left;
  };
  using Key = std::pair<int, short>;  // A socket, and a direction.
  std::map<Key, std::deque<Piece>> queues_;

  void add(ncclComm *comm, int peer, short direction, const void *at, size_t bytes) {
    // A rank's two ends of its own socket pair stand last and at its rank.
    int socket = peer == comm->rank && direction == POLLIN ? comm->sockets.back() : comm->sockets[peer];
    if (bytes) queues_[{socket, direction}].push_back({comm, peer, (char *)at, bytes});
  }

  void advance(Key key) {
    Piece &piece = queues_[key].front();
    ssize_t moved = key.second == POLLIN ? read(key.first, piece.at, piece.left) : write(key.first, piece.at, piece.left);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (moved <= 0) throw std::runtime_error("rank " + to_string(piece.peer) + " has gone without this collective");
    piece.at += moved;
    if (!(piece.left -= moved)) queues_[key].pop_front();
    if (queues_[key].empty()) queues_.erase(key);
  }
};

// Each rank is sent `bytes` from its place in `from`, and they are all laid side by side in `to`.
void exchange(ncclComm *comm, const void *from, size_t stride, void *to, size_t bytes) {
  Transfers transfers;
  for (int peer = 0; peer < comm->size; peer++) {
    transfers.send(comm, peer, (const char *)from + peer * stride, bytes);
    transfers.receive(comm, peer, (char *)to + peer * bytes, bytes);
  }
  transfers.finish();
}

std::vector<Label> gather_labels(ncclComm *comm, const std::string &mine) {
  std::vector<Label> all(comm->size);
  exchange(comm, label(mine).data(), 0, all.data(), sizeof(Label));
  return all;
}

template <typename Work> ncclResult_t reporting(Work work) {
  try {
    work();
    return ncclSuccess;
  } catch (const std::exception &error) {
    last_error = error.what();
    return ncclInvalidUsage;
  }
}

// `work` gets the size in bytes, once all ranks are known to be in this collective. `detail` is a root or an operation.
template <typename Work>
ncclResult_t collective(ncclComm *comm, std::string name, size_t count, ncclDataType_t type, int detail, Work work) {
  return reporting([&] {
    name += "(" + to_string(count) + " of type " + to_string(type) + ", " + to_string(detail) + ")";
    auto all = gather_labels(comm, name);
    for (int peer = 0; peer < comm->size; peer++)
      if (all[peer] != label(name))
        throw std::runtime_error("this rank is in " + name + ", and rank " + to_string(peer) + " in " + all[peer].data());
    work(count * WIDTH[type]);
  });
}

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <typename T> void fold(const std::vector<char> &bytes, void *to, size_t count, int ranks, ncclRedOp_t op) {
  auto all = (const T *)bytes.data();
  for (size_t i = 0; i < count; i++) {
    T value = all[i];
    for (int rank = 1; rank < ranks; rank++) {
      T next = all[rank * count + i];
      value = op == ncclMax ? std::max(value, next) : op == ncclMin ? std::min(value, next) : T(value + next);
    }
    ((T *)to)[i] = op == ncclAvg ? T(value / ranks) : value;
  }
}

void reduce(ncclComm *comm, const void *from, size_t stride, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  static const std::map<ncclDataType_t, decltype(&fold<float>)> folds = {
      {ncclUint8, fold<uint8_t>}, {ncclInt32, fold<int32_t>},  {ncclInt64, fold<int64_t>},
      {ncclFloat32, fold<float>}, {ncclFloat64, fold<double>}, {ncclBfloat16, fold<BFloat16>}};
  if (!folds.contains(type) || op == ncclProd || op > ncclAvg) throw std::runtime_error("this reduction is not simulated");
  std::vector<char> all(comm->size * count * WIDTH[type]);
  exchange(comm, from, stride, all.data(), count * WIDTH[type]);
  folds.at(type)(all, to, count, comm->size, op);
}

sockaddr_un address_of(const ncclUniqueId &id, int rank) {
  sockaddr_un address{AF_UNIX};
  (id.internal + ("-" + to_string(rank))).copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

// Each rank calls the lower ones, and is called by the higher.
void connect_all(ncclComm *comm, const ncclUniqueId &id) {
  auto checked = [](int result) { return result < 0 ? throw std::runtime_error(std::strerror(errno)) : result; };
  auto new_socket = [&] { return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); };
  auto wait_until = [](auto is_done) {
    for (int waited_ms = 0; !is_done(); waited_ms += TICK_MS, usleep(TICK_MS * 1000))
      if (waited_ms > TIMEOUT_MS) throw std::runtime_error("a rank did not join");
  };
  auto own = address_of(id, comm->rank);
  pollfd listener{new_socket(), POLLIN};
  checked(bind(listener.fd, (sockaddr *)&own, sizeof own));
  checked(listen(listener.fd, comm->size));
  for (int peer = 0; peer < comm->rank; peer++) {
    auto theirs = address_of(id, peer);
    int calling = comm->sockets[peer] = new_socket();
    wait_until([&] { return !connect(calling, (sockaddr *)&theirs, sizeof theirs); });
    checked(write(calling, &comm->rank, sizeof(int)));
  }
  for (int missing = comm->size - 1 - comm->rank, peer; missing; missing--) {
    wait_until([&] { return poll(&listener, 1, 0) > 0; });
    int called = checked(accept4(listener.fd, nullptr, nullptr, SOCK_CLOEXEC));
    checked(read(called, &peer, sizeof peer));
    comm->sockets.at(peer) = called;
  }
  close(listener.fd);
  unlink(own.sun_path);
  int pair[2];
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair));
  comm->sockets[comm->rank] = pair[0];
  comm->sockets.back() = pair[1];
  for (int socket : comm->sockets) fcntl(socket, F_SETFL, O_NONBLOCK);
}

void refuse_a_shared_card(ncclComm *comm) {
  Label host{};
  gethostname(host.data(), 64);
  auto card = "card " + to_string(visible_cards().at(current_device)) + " of " + host.data();
  auto all = gather_labels(comm, card);
  if (std::ranges::count(all, label(card)) > 1) throw std::runtime_error("Duplicate GPU detected: " + card);
}

thread_local int open_groups = 0;
thread_local Transfers grouped;

ncclResult_t finish_unless_grouped() {
  return reporting([] { open_groups ? void() : std::exchange(grouped, {}).finish(); });
}
}  // namespace

extern "C" {
const char *ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  *id = {};
  (std::getenv("SIMULATED_SOCKETS") + ("/" + to_string(std::random_device()()))).copy(id->internal, sizeof *id - 1);
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{rank, size, std::vector<int>(size + 1, -1)};  // Never deleted: other threads may be in it.
  return reporting([&] {
    connect_all(*comm, id);
    refuse_a_shared_card(*comm);
  });
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *) {
  return ncclCommInitRank(comm, size, id, rank);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm->is_aborted.exchange(true))
    for (int socket : comm->sockets) shutdown(socket, SHUT_RDWR);
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t) {
  return collective(comm, "broadcast", count, type, root, [&](size_t bytes) {
    Transfers transfers;
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++) transfers.send(comm, peer, from, bytes);
    transfers.receive(comm, root, to, bytes);
    transfers.finish();
  });
}
ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t) {
  return collective(comm, "all-gather", count, type, 0, [&](size_t bytes) { exchange(comm, from, 0, to, bytes); });
}
ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t) {
  return collective(comm, "all-to-all", count, type, 0, [&](size_t bytes) { exchange(comm, from, bytes, to, bytes); });
}
ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t) {
  return collective(comm, "all-reduce", count, type, op, [&](size_t) { reduce(comm, from, 0, to, count, type, op); });
}
ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t) {
  return collective(comm, "reduce-scatter", count, type, op,
                    [&](size_t bytes) { reduce(comm, from, bytes, to, count, type, op); });
}

ncclResult_t ncclGroupStart() { return open_groups++, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return open_groups--, finish_unless_grouped(); }
ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  grouped.send(comm, peer, from, count * WIDTH[type]);
  return finish_unless_grouped();
}
ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  grouped.receive(comm, peer, to, count * WIDTH[type]);
  return finish_unless_grouped();
}
}
