package qulymph.core

/** Holds the `Host` of this process. The extension replaces it when QuPath's window starts. */
class Hosts {
    static volatile Host current = new HeadlessHost()
}
