// The threads that share an operation's tiles. The caller is the first of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

namespace twinpool {

// Where one thread runs.
struct Seat {
    int cpu;  // Negative: wherever the system likes.
    // For a borrowed core, a byte that its owner, another process, sets while it has work.
    const uint8_t* taken;
};

class Team {
  public:
    explicit Team(const std::vector<Seat>& seats);
    ~Team();

    int size() const { return threads_; }

    int free_seats() const;

    // Operations finished so far.
    uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

    // Moves the first thread that calls it to the first seat. Others may stand in for that one.
    void lead();

    // Calls work(first, end, thread) until all of `tiles` are done. A thread claims at most
    // `longest` tiles at once, which bounds how long an owner waits for its core.
    template <class Work>
    void share(int tiles, int longest, const Work& work) {
        auto call = [](const void* work, int first, int end, int thread) {
            (*static_cast<const Work*>(work))(first, end, thread);
        };
        run({call, &work, tiles}, longest);
    }

  private:
    struct Job {
        void (*call)(const void* work, int first, int end, int thread);
        const void* work;
        int tiles;
    };

    enum State : uint32_t { kParked, kAwake, kResting, kDismissed };

    struct Helper {
        Seat seat;
        alignas(64) std::atomic<uint32_t> state{kParked};
        std::thread thread;
    };

    void run(Job job, int longest);
    bool claim(int thread);
    void help(Helper& helper, int thread);

    const int threads_, leader_cpu_;
    bool led_ = false;
    std::deque<Helper> helpers_;
    std::atomic<uint64_t> progress_{0};

    // A thread reads job_ only while it holds unfinished tiles, and run() outlasts those.
    Job job_{};
    alignas(64) std::atomic<int> unclaimed_{0};
    std::atomic<int> longest_{1};
    alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace twinpool
