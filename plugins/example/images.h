// Find and read image files, as `deploycc predict` does.
#pragma once

#include <deploycc/deploycc.h>

#include <filesystem>

struct ImageFile {
    std::string name;  // The path below the folder that was given; the whole path if two would clash.
    std::filesystem::path path;
    std::uint64_t id = 0;  // Its stem, if all stems are different numbers; otherwise its position, from 1.
};

// Folders are searched with their subfolders, skipping hidden files and overlays.
std::vector<ImageFile> find_images(const std::vector<std::filesystem::path>& paths);

struct Picture {
    int width = 0, height = 0;
    std::vector<std::uint8_t> rgb;

    deploycc::Image image() const { return {rgb.data(), width, height}; }
};

// Decodes a JPEG or PNG file and turns it upright. One too large for the model is refused before it is decoded.
Picture read_picture(const std::filesystem::path& path, const deploycc::Model& model);
