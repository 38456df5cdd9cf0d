//! Having the ranks write their flight records before a signal ends them.

use dist_status::Contact;
use rustix::process::Signal;

use crate::guard::Guard;

/// It costs nothing unless a rank of this launcher has a `flight_dir`.
pub(crate) fn save(guard: &Guard) {
    let ranks = dist_status::contacts_of(std::process::id()).unwrap_or_default().into_iter();
    let reachable = ranks.filter(|&(pid, _)| guard.owns(pid) && dist_status::shares_network(pid));
    let silent = Contact::save_records(reachable.map(|(_, contact)| contact).collect());
    // A stopped rank is woken only now, since it lets the others go on.
    if !silent.is_empty() {
        guard.signal(Signal::CONT);
        Contact::save_records(silent);
    }
}
