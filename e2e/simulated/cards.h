// Which cards there are. SIMULATED_CARDS counts the machine's, and CUDA_VISIBLE_DEVICES chooses among them.
#pragma once
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

constexpr size_t CARD_BYTES = 143771UL << 20;

inline int card_count() { return std::atoi(std::getenv("SIMULATED_CARDS")); }

// As the driver does, it reads the variable once, and stops at the first word that names no card.
inline const std::vector<int> &visible_cards() {
  static const std::vector<int> cards = [] {
    std::vector<int> found;
    const char *chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    for (int card = 0; !chosen && card < card_count(); card++) found.push_back(card);
    std::istringstream words(chosen ? chosen : "");
    for (int card; words >> card && card >= 0 && card < card_count(); words.ignore()) found.push_back(card);
    return found;
  }();
  return cards;
}

inline thread_local int current_device = 0;
