//! For stores that change only how another one waits.

/// The methods of `Store` that never wait, passed on to a field.
macro_rules! forward_all_but_get {
    ($field:ident) => {
        fn set(&self, key: &str, value: &[u8]) -> Result<()> {
            self.$field.set(key, value)
        }

        fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
            self.$field.try_get(key)
        }

        fn add(&self, key: &str, delta: i64) -> Result<i64> {
            self.$field.add(key, delta)
        }

        fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Option<Vec<u8>>> {
            self.$field.compare_set(key, old, new)
        }

        fn delete(&self, key: &str) -> Result<bool> {
            self.$field.delete(key)
        }

        fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
            self.$field.lease(key, value)
        }

        fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
            self.$field.multi_get(keys)
        }

        fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
            self.$field.multi_write(changes)
        }
    };
}
