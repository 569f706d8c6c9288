#include <algorithm>
#include <charconv>
#include <set>

#include "images.h"

namespace fs = std::filesystem;

namespace {

// Formats that only Python decodes are listed too, so that they are reported and other images keep their ids.
bool is_image(const fs::path& relative) {
    static const std::set<std::string> suffixes = {".bmp", ".gif", ".jpeg", ".jpg", ".png",
                                                   ".ppm", ".tif", ".tiff", ".webp"};
    std::string suffix = relative.extension().string();
    for (char& letter : suffix) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const bool overlay = relative.extension() == ".png" && relative.stem().extension() == ".overlay";
    const auto hidden = [](const fs::path& part) { return part.native()[0] == '.'; };
    return suffixes.count(suffix) && !overlay && std::none_of(relative.begin(), relative.end(), hidden);
}

std::vector<ImageFile> files_at(const fs::path& path) {
    if (!fs::exists(path)) throw deploycc::Error(path.string() + " does not exist. Check the path.");
    if (!fs::is_directory(path)) return {{path.filename().string(), path}};
    std::set<fs::path> inside;
    for (const auto& entry : fs::recursive_directory_iterator(path, fs::directory_options::skip_permission_denied)) {
        const fs::path relative = entry.path().lexically_relative(path);
        if (!entry.is_directory() && is_image(relative)) inside.insert(relative);
    }
    if (inside.empty())
        throw deploycc::Error(path.string() + " holds no images. Give a folder with JPEG or PNG files.");
    std::vector<ImageFile> files;
    for (const auto& relative : inside) files.push_back({relative.string(), path / relative});
    return files;
}

// As Python's pathlib prints it: without "." parts or doubled slashes.
std::string spelled(const fs::path& path) {
    fs::path plain;
    for (const auto& part : path) {
        if (part != ".") plain /= part;
    }
    return plain.string();
}

}  // namespace

std::vector<ImageFile> find_images(const std::vector<fs::path>& paths) {
    std::vector<ImageFile> found, files;
    std::multiset<std::string> uses;
    for (const auto& path : paths) {
        for (const auto& file : files_at(path)) {
            found.push_back(file);
            uses.insert(file.name);
        }
    }
    std::set<std::string> names;
    std::set<std::uint64_t> numbers;
    for (auto& file : found) {
        if (uses.count(file.name) > 1) file.name = spelled(file.path);
        if (!names.insert(file.name).second) continue;
        const std::string stem = fs::path(file.name).stem().string();
        const auto [end, error] = std::from_chars(stem.data(), stem.data() + stem.size(), file.id);
        if (error == std::errc() && end == stem.data() + stem.size()) numbers.insert(file.id);
        files.push_back(file);
    }
    if (numbers.size() != files.size()) {
        for (std::size_t at = 0; at < files.size(); ++at) files[at].id = at + 1;
    }
    return files;
}
